//! The variables that put every rank of a job on rsmlx.
//!
//! Those that choose a path are replaced, since a leftover would bypass rsmlx in silence. Lists
//! are added to. Working them out again in the resulting environment changes nothing.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use crate::fabric::Core;
use crate::mpi::{Kind, Mpi};

/// Who carries traffic within a node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnNode {
    Rsmlx,
    Mpi,
}

/// Open MPI before 5 forwards the variables that this one names.
pub const ENV_LIST: &str = "OMPI_MCA_mca_base_env_list";

/// Each variable's new value, or `None` to unset it.
#[derive(Default)]
pub struct Environment(pub BTreeMap<&'static str, Option<OsString>>);

impl Environment {
    /// With `certain`, the job is known to use `mpi`. Otherwise that is only the one on PATH, and
    /// the variables of every MPI are set: none of them reads another's.
    pub fn for_job(plugin: &Path, mpi: Option<&Mpi>, certain: bool, on_node: OnNode) -> Self {
        let mut all = Self::default();
        let core = Core::of(mpi);
        all.set("FI_PROVIDER", "rsmlx");
        all.set("FI_PROVIDER_PATH", core.provider_path(plugin));
        if let Some(intel) = mpi.filter(|mpi| mpi.kind == Kind::Intel) {
            all.activate_intel(intel, &core);
        }
        if !certain {
            for kind in [Kind::Intel, Kind::Mpich, Kind::OpenMpi { major: 5 }] {
                all.select(kind, on_node);
            }
        }
        if let Some(mpi) = mpi {
            all.select(mpi.kind, on_node);
        }
        all
    }

    fn select(&mut self, kind: Kind, on_node: OnNode) {
        let choose = |ours, theirs| if on_node == OnNode::Rsmlx { ours } else { theirs };
        match kind {
            Kind::Intel => {
                self.set("I_MPI_FABRICS", choose("ofi", "shm:ofi"));
                self.unset(["I_MPI_OFI_PROVIDER"]);
                if on_node == OnNode::Rsmlx {
                    // Collectives use Intel's own shared memory even with the fabric set to `ofi`.
                    self.set_default("I_MPI_COLL_INTRANODE", "pt2pt");
                }
            }
            Kind::Mpich => {
                self.set("MPIR_CVAR_CH4_NETMOD", "ofi");
                self.set("MPIR_CVAR_NOLOCAL", choose("1", "0"));
                self.unset(["MPIR_CVAR_OFI_USE_PROVIDER", "MVP_OFI_USE_PROVIDER"]);
                self.unset(["MVP_CH4_NETMOD", "MVP_NOLOCAL"]);
            }
            Kind::OpenMpi { major } => {
                // Only ob1 can give local and remote peers different paths.
                self.set("OMPI_MCA_pml", choose("cm", "ob1"));
                self.set("OMPI_MCA_mtl", "ofi");
                self.set("OMPI_MCA_btl", choose("ofi,self", "ofi,self,vader"));
                self.set("OMPI_MCA_btl_ofi_mode", choose("0", "2"));
                self.set("OMPI_MCA_opal_common_ofi_provider_include", "rsmlx");
                // `osc/sm` stays, as `MPI_Win_allocate_shared` has no other. Before 5, `osc/rdma`
                // crashes inside `btl/ofi` on a compare-and-swap, so windows go as messages.
                self.set("OMPI_MCA_osc", if major >= 5 { "^ucx" } else { "^ucx,rdma" });
                // These run on UCX.
                self.set_default("OMPI_MCA_coll", "^ucc,hcoll");
                self.forward_to_remote_ranks(major);
            }
        }
    }

    /// Unlike the other launchers, Open MPI's passes on only the variables that it is told to.
    fn forward_to_remote_ranks(&mut self, major: u32) {
        if major >= 5 {
            let patterns = ["OMPI_*", "OPAL_*", "FI_*"].map(String::from);
            return self.add_to("PMIX_MCA_pmdl_ompi_include_envars", ",", patterns);
        }
        let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let names = self.0.keys().map(|&name| name.to_owned()).chain(inherited);
        let names: Vec<_> = names.filter(|name| name.starts_with("FI_")).collect();
        self.add_to(ENV_LIST, ";", names);
    }

    /// What Intel's `vars.sh` would have done. Its Python package comes without one.
    fn activate_intel(&mut self, mpi: &Mpi, core: &Core) {
        self.set_default("I_MPI_ROOT", mpi.prefix());
        self.put_on("PATH", &mpi.bin);
        if let Some(folder) = core.file.parent().filter(|_| core.is_intels) {
            self.put_on("LD_LIBRARY_PATH", folder);
        }
    }

    fn set(&mut self, name: &'static str, value: impl AsRef<OsStr>) {
        self.0.insert(name, Some(value.as_ref().to_owned()));
    }

    fn set_default(&mut self, name: &'static str, value: impl AsRef<OsStr>) {
        self.set(name, variable(name).as_deref().unwrap_or(value.as_ref()));
    }

    fn unset<const N: usize>(&mut self, names: [&'static str; N]) {
        let present = names.into_iter().filter(|name| env::var_os(name).is_some());
        self.0.extend(present.map(|name| (name, None)));
    }

    fn add_to(&mut self, name: &'static str, comma: &str, new: impl IntoIterator<Item = String>) {
        let old = env::var(name).unwrap_or_default();
        let mut list: Vec<_> = old.split_terminator(comma).map(String::from).collect();
        for item in new {
            if !list.contains(&item) {
                list.push(item);
            }
        }
        self.set(name, list.join(comma));
    }

    /// Puts `folder` first on a search path that lacks it.
    fn put_on(&mut self, name: &'static str, folder: &Path) {
        let mut value = folder.as_os_str().to_owned();
        if let Some(old) = variable(name) {
            if env::split_paths(&old).any(|it| it.canonicalize().is_ok_and(|it| it == folder)) {
                return;
            }
            value.extend([":".as_ref(), old.as_os_str()]);
        }
        self.set(name, value);
    }
}

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}
