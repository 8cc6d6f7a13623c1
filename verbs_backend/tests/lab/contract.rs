//! The contract of every transport, on each choice of carriers.

macro_rules! on_each {
    ($($carriers:ident),*) => {$(
        mod $carriers {
            transport::contract_tests!(
                #[ignore = "needs an RDMA device"]
                open: crate::end::opener(concat!("TRANSPORTS=", stringify!($carriers)))
            );
        }
    )*};
}

on_each!(all, ud, rc);
