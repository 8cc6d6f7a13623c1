//! The one panic guard. A panic that reached C would abort the application.

use std::any::Any;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use libfabric_sys::FI_EOTHER;

/// What an entry point can return.
pub trait Status {
    /// How this type reports the negative error `code`, as far as it can.
    fn failure(code: c_int) -> Self;
}

macro_rules! status {
    ($(impl$(<$generic:ident>)? for $type:ty = |$code:pat_param| $value:expr;)*) => {$(
        impl$(<$generic>)? Status for $type {
            fn failure($code: c_int) -> Self {
                $value
            }
        }
    )*};
}
status! {
    impl for c_int = |code| code;
    impl for isize = |code| code as isize;
    impl for u64 = |_| 0;
    impl<T> for *const T = |_| std::ptr::null();
    impl<T> for *mut T = |_| std::ptr::null_mut();
}

/// Runs the body of an entry point, and turns a panic into `-FI_EOTHER`. Unwinding is driven by
/// tables, so this adds no instruction to a call that does not panic.
#[inline(always)]
pub fn guard<R: Status>(body: impl FnOnce() -> R) -> R {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        report(panic);
        R::failure(-FI_EOTHER)
    })
}

#[cold]
#[inline(never)]
fn report(panic: Box<dyn Any + Send>) {
    if panic.is::<platform::Overlap>() {
        return log::error!(
            "two threads are calling into a domain that the application opened with \
             FI_THREAD_DOMAIN: it has to serialise its calls, or ask for FI_THREAD_SAFE"
        );
    }
    if panic.is::<platform::Poisoned>() {
        return log::error!("an endpoint is out of use since an earlier call failed inside rsmlx");
    }
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    log::error!("a call failed on a bug in rsmlx ({text}); please report it");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_of_the_entry_points_type() {
        assert_eq!(guard(|| 7), 7);
        assert_eq!(guard::<c_int>(|| panic!("on purpose")), -FI_EOTHER);
        assert_eq!(guard::<isize>(|| panic!("on purpose")), -FI_EOTHER as isize);
        assert!(guard::<*const u8>(|| panic!("on purpose")).is_null());
    }
}
