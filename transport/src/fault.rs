//! Why a peer cannot be reached.

/// The kind of failure, for completions. Whoever finds one logs the particulars once, with
/// `log::error!`: both ends, and the remedy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("not an rsmlx address")]
    BadAddress,
    #[error("the peer runs an incompatible version of rsmlx")]
    Version,
    #[error("no path to the peer: it is gone, or shares neither memory nor a fabric with us")]
    Unreachable,
    #[error("the peer closed its endpoint")]
    Closed,
    #[error("the peer's process died")]
    Died,
    #[error("the peer did not answer within FI_RSMLX_PEER_TIMEOUT")]
    TimedOut,
    #[error("the local RDMA port is down")]
    PortDown,
    #[error("too little locked memory for RDMA: raise `ulimit -l`")]
    LockedMemory,
    #[error("out of memory, mappings or adapter resources")]
    Exhausted,
    #[error("the peer sent something malformed")]
    Protocol,
}
