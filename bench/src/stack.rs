//! The stacks under comparison, the sites where they run, and the MPI and settings of each.

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, ValueEnum)]
pub enum Stack {
    Rsmlx,
    /// libfabric's shm provider
    Shm,
    /// Intel MPI's own shared memory
    Intel,
    /// Open MPI's own shared memory
    Ompi,
    /// UCX under MPICH
    Ucx,
    /// libfabric's verbs;ofi_rxm
    Rxm,
    /// libfabric's verbs;ofi_rxd
    Rxd,
    /// rsmlx between network namespaces
    RsmlxTcp,
    /// libfabric's tcp provider, likewise
    Tcp,
    /// Open MPI's own TCP, likewise
    OmpiTcp,
    /// UCX's TCP under Open MPI, likewise
    UcxTcp,
}

impl Stack {
    /// The stacks that run between the hosts of `ci/veth-hosts`.
    pub const ON_TCP: [Self; 4] = [Self::RsmlxTcp, Self::Tcp, Self::OmpiTcp, Self::UcxTcp];

    pub fn is_on_tcp(self) -> bool {
        Self::ON_TCP.contains(&self)
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Rsmlx => "rsmlx",
            Self::Shm => "libfabric shm",
            Self::Intel => "Intel shm",
            Self::Ompi => "Open MPI sm",
            Self::Ucx => "UCX",
            Self::Rxm => "verbs;ofi_rxm",
            Self::Rxd => "verbs;ofi_rxd",
            Self::RsmlxTcp => "rsmlx TCP",
            Self::Tcp => "libfabric tcp",
            Self::OmpiTcp => "Open MPI TCP",
            Self::UcxTcp => "UCX TCP",
        }
    }

    /// What `ci/mpi` is given. For UCX any provider will do: it turns off MPICH's shared memory.
    pub fn provider(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Intel | Self::Ompi | Self::OmpiTcp | Self::UcxTcp => "native",
            Self::Ucx | Self::Tcp => "tcp",
            Self::RsmlxTcp => "rsmlx",
            Self::Rsmlx | Self::Rxm | Self::Rxd => self.title(),
        }
    }

    pub fn is_provider(self) -> bool {
        !matches!(self, Self::Intel | Self::Ompi | Self::Ucx | Self::OmpiTcp | Self::UcxTcp)
    }
}

/// Makes a program end in `MPI_Abort` once it has reported; `finish.h` says why.
pub const ABORT: &str = "BENCH_ABORT=1";

/// Where the ranks run.
#[derive(Clone, Debug, PartialEq)]
pub enum Site {
    OneHost,
    /// The two guests of `ci/rxe-lab`, from inside.
    Lab,
    /// Two ConnectX-6 hosts of the stand-in for libibverbs.
    StandIn,
    /// Two hosts of `ci/veth-hosts`.
    Namespaces,
    /// Two real hosts, separated by a comma.
    Cluster(String),
}

impl Site {
    pub fn mpi(&self, stack: Stack) -> &'static str {
        match (self, stack) {
            (_, Stack::Ompi | Stack::OmpiTcp | Stack::UcxTcp) => "ompi",
            // The one MPI that runs all four network stacks, so that only the stack differs.
            (Self::Lab | Self::StandIn, _) | (_, Stack::Ucx) => "mpich",
            _ => "impi",
        }
    }

    pub fn settings(&self, stack: Stack) -> &'static [&'static str] {
        const UCX: &str = "MPIR_CVAR_CH4_NETMOD=ucx";
        match (self, stack) {
            (_, Stack::Rsmlx | Stack::RsmlxTcp) => &["FI_RSMLX_STATS=1"],
            (_, Stack::OmpiTcp) => &["OMPI_MCA_btl=tcp,self"],
            // Unless told otherwise, Open MPI takes UCX only for Mellanox adapters.
            (_, Stack::UcxTcp) => &[
                "OMPI_MCA_pml=ucx",
                "OMPI_MCA_opal_common_ucx_tls=any",
                "OMPI_MCA_opal_common_ucx_devices=any",
                "UCX_TLS=tcp,self",
                "UCX_NET_DEVICES=eth0",
            ],
            // With a provider beside it, Intel MPI polls that too and is up to four times slower.
            (_, Stack::Intel) => &["I_MPI_FABRICS=shm"],
            (Self::OneHost, Stack::Ucx) => &[UCX, "UCX_TLS=sm,self"],
            (Self::Lab, Stack::Ucx) => &[UCX, "UCX_TLS=rc_verbs,ud_verbs,sm,self", ABORT],
            (Self::Cluster(_), Stack::Ucx) => &[UCX, "UCX_TLS=ib,sm,self"],
            // By default rxm asks for a larger completion queue than Soft-RoCE allows.
            (Self::Lab, Stack::Rxm) => &["FI_UNIVERSE_SIZE=32"],
            _ => &[],
        }
    }
}
