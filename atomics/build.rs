//! Compiles the arithmetic on `long double`.

fn main() {
    cc::Build::new().file("src/long_double.c").warnings_into_errors(true).compile("long_double");
    println!("cargo::rerun-if-changed=src/long_double.c");
}
