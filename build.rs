fn main() {
    // libfabric calls `dlclose` from its own destructor. If our code were unmapped then, any
    // thread of ours that belongs to an endpoint left open would crash the process.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
