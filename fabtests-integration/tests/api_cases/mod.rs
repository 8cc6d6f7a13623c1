//! Turns the cases of the programs in `api/` into tests.

use fabtests_integration::Job;

/// One case of one program.
pub fn case(program: &str, name: &str) -> Job {
    Job::api(program).arg(name).time_limit(300)
}

/// A module of tests for each program, and in it one that fails if a case was left out.
macro_rules! cases {
    ($($program:ident { $($(#[$attribute:meta])* $case:ident,)* })*) => {$(
        mod $program {
            use crate::api_cases::case;

            $(#[test]
            $(#[$attribute])*
            fn $case() {
                case(stringify!($program), stringify!($case)).run().assert_passed();
            })*

            #[test]
            fn every_case_is_a_test() {
                let outcome = case(stringify!($program), "--list").run();
                let listed: Vec<_> = outcome.assert_passed().stdout.lines().collect();
                assert_eq!(listed, [$(stringify!($case)),*]);
            }
        }
    )*};
}
pub(crate) use cases;
