//! Which values of an MPI's variables let a job bypass rsmlx, and the line that says so.
//!
//! `rsmlx run` overrules the environment that it inherits. A command's own options and some files
//! outrank it in turn. Those are the user's to choose, so they are reported and left as they are.

mod changes;

use std::env;
use std::path::Path;

pub use changes::Changes;
use changes::{Action, Change};

use crate::environment::OnNode;
use crate::mpi::Kind;

/// What a job is meant to do.
pub struct Job<'a> {
    pub plugin: &'a Path,
    /// The MPIs that it may use.
    pub kinds: &'a [Kind],
    pub on_node: OnNode,
}

/// How much goes by another path, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Extent {
    Windows,
    OnNode,
    All,
}

/// A rank that lacks either of these cannot find rsmlx, or has no reason to choose it.
const NEEDED: [&str; 2] = ["FI_PROVIDER", "FI_PROVIDER_PATH"];

/// The warning for a job that bypasses rsmlx even under `rsmlx run`.
pub fn despite_run(job: &Job, changes: &Changes) -> Option<String> {
    let is_set = |name: &str| {
        changes.all.iter().any(|it| matches!(&it.action, Action::Set(set, _) if set == name))
    };
    let extent = |change: &Change| {
        let lost = |dropped: &dyn Fn(&str) -> bool| {
            NEEDED.iter().any(|name| dropped(name) && !is_set(name)).then_some(Extent::All)
        };
        match &change.action {
            Action::Set(name, value) => job.bypassed_by(name, value),
            Action::Drop(patterns) => lost(&|name| patterns.iter().any(|it| matches(it, name))),
            Action::KeepOnly(patterns) => {
                lost(&|name| !patterns.iter().any(|it| matches(it, name)))
            }
        }
    };
    warning(changes.all.iter().filter_map(|it| Some((it.origin.clone(), extent(it)?))))
}

/// The warning for a job that is started in this environment as it is.
pub fn without_run(job: &Job) -> Option<String> {
    let set = env::vars_os().filter_map(|(name, value)| {
        let (name, value) = (name.into_string().ok()?, value.into_string().ok()?);
        // An MPI's own activation script sets the path, a site the agent, and `--mpi-shm` ob1.
        let usual = name == "FI_PROVIDER_PATH" || name.ends_with("_agent") || value.is_empty();
        let job = Job { on_node: OnNode::Mpi, ..*job };
        let extent = job.bypassed_by(&name, &value).filter(|_| !usual)?;
        Some((format!("`{}`", format!("{name}={value}").escape_debug()), extent))
    });
    warning(set)
}

fn warning(causes: impl Iterator<Item = (String, Extent)>) -> Option<String> {
    let (mut origins, extents): (Vec<_>, Vec<_>) = causes.unzip();
    origins.dedup();
    let what = match extents.into_iter().max()? {
        Extent::Windows => "windows",
        Extent::OnNode => "traffic within a node",
        Extent::All => "the job",
    };
    let verb = if origins.len() == 1 { "lets" } else { "let" };
    Some(format!("{} {verb} {what} bypass rsmlx", origins.join(" and ")))
}

/// A name, or a prefix followed by `*`.
fn matches(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix))
}

/// Whether a list such as `a,b` or `^c,d` allows `name`. An empty one allows everything.
fn admits(list: &str, name: &str) -> bool {
    let names = |list: &str| list.split(',').any(|item| item.trim() == name);
    list.strip_prefix('^').map_or(list.is_empty() || names(list), |excluded| !names(excluded))
}

impl Job<'_> {
    fn bypassed_by(&self, name: &str, value: &str) -> Option<Extent> {
        if name == "FI_PROVIDER_PATH" {
            let mut entries =
                value.split(':').map(|it| Path::new(it.trim_start_matches(['@', '+'])));
            let found = entries.any(|it| it == self.plugin || Some(it) == self.plugin.parent());
            return (!found).then_some(Extent::All);
        }
        let value = value.trim().to_lowercase();
        if name == "FI_PROVIDER" {
            return (value != "rsmlx").then_some(Extent::All);
        }
        self.kinds.iter().find_map(|kind| match kind {
            Kind::Intel => self.bypassed_in_intel(name, &value),
            Kind::Mpich => self.bypassed_in_mpich(name, &value),
            Kind::OpenMpi { .. } => {
                self.bypassed_in_open_mpi(name.strip_prefix("OMPI_MCA_")?, &value)
            }
        })
    }

    fn bypassed_in_intel(&self, name: &str, value: &str) -> Option<Extent> {
        match name {
            "I_MPI_OFI_PROVIDER" if value != "rsmlx" => Some(Extent::All),
            "I_MPI_FABRICS" if value == "shm" => Some(Extent::All),
            "I_MPI_FABRICS" if !value.starts_with("ofi") && self.on_node != OnNode::Mpi => {
                Some(Extent::OnNode)
            }
            _ => None,
        }
    }

    fn bypassed_in_mpich(&self, name: &str, value: &str) -> Option<Extent> {
        // `run` sets the first of these, which only the second outranks.
        match name.strip_prefix("MPIR_CVAR_").or_else(|| name.strip_prefix("MVP_"))? {
            "CH4_NETMOD" if value != "ofi" => Some(Extent::All),
            "NOLOCAL" if self.on_node == OnNode::Rsmlx => {
                matches!(value, "0" | "no" | "off" | "false").then_some(Extent::OnNode)
            }
            _ => None,
        }
    }

    fn bypassed_in_open_mpi(&self, parameter: &str, value: &str) -> Option<Extent> {
        let admits = |name| admits(value, name);
        // ob1 sends through the btls, which otherwise carry only windows.
        let on_btls = if self.on_node == OnNode::Mpi { Extent::All } else { Extent::Windows };
        match parameter {
            "pml" if admits("ucx") || !(admits("cm") || admits("ob1")) => Some(Extent::All),
            "pml" if !admits("cm") && self.on_node == OnNode::WhereHarmless => Some(Extent::OnNode),
            "mtl" if !admits("ofi") && self.on_node != OnNode::Mpi => Some(Extent::All),
            "btl" if !admits("ofi") => Some(on_btls),
            "btl" if (admits("vader") || admits("sm")) && self.on_node == OnNode::Rsmlx => {
                Some(Extent::Windows)
            }
            // It replaces the command that hands the plugin's path to other nodes.
            "orte_launch_agent" if !value.contains("fi_provider_path=") => Some(Extent::All),
            "osc" if admits("ucx") => Some(Extent::Windows),
            _ if parameter.ends_with("_ofi_provider_include") && !admits("rsmlx") => {
                Some(Extent::All)
            }
            _ if parameter.ends_with("_ofi_provider_exclude") && !value.is_empty() => {
                admits("rsmlx").then_some(Extent::All)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn warning_for(line: &str, on_node: OnNode) -> Option<String> {
        let command: Vec<_> = shlex::split(line).unwrap().into_iter().map(Into::into).collect();
        let kinds = Kind::candidates(None, false);
        let job = Job { plugin: Path::new("/p/librsmlx-fi.so"), kinds: &kinds, on_node };
        despite_run(&job, &Changes::of_job(&command, None))
    }

    #[test]
    fn the_warning_quotes_the_words_that_bypass_rsmlx() {
        for (line, words) in [
            ("time -v mpirun --oversubscribe --mca pml ucx app", "--mca pml ucx"),
            ("mpirun -n 1 a : -n 1 -env FI_PROVIDER=tcp b", "-env FI_PROVIDER=tcp"),
            ("mpiexec -launcher-exec sh -genv I_MPI_FABRICS ' SHM' a", "-genv I_MPI_FABRICS  SHM"),
            ("mpiexec -genvlist PATH,FI_PROVIDER app", "-genvlist PATH,FI_PROVIDER"),
            ("mpiexec -genvexcl 'FI_*' app", "-genvexcl FI_*"),
            ("mpirun -x FI_PROVIDER_PATH=/other app", "-x FI_PROVIDER_PATH=/other"),
            ("mpirun -x 'FI_PROVIDER=a\nb' app", r"-x FI_PROVIDER=a\nb"),
            ("mpirun -n 2 numactl -l env --unset=FI_PROVIDER app", "--unset=FI_PROVIDER"),
            ("env - mpirun app", "-"),
            ("bash -ec 'cd x; mpirun -mca mtl psm2 app'", "-mca mtl psm2"),
            ("srun -n 2 --export=NONE app", "--export=NONE"),
            ("srun --export ALL,FI_PROVIDER=verbs app", "--export ALL,FI_PROVIDER=verbs"),
            ("mpirun_rsh -np 2 a b app", "mpirun_rsh"),
        ] {
            let expected = format!("`{words}` lets the job bypass rsmlx");
            assert_eq!(warning_for(line, OnNode::WhereHarmless), Some(expected), "{line}");
        }
    }

    #[test]
    fn a_command_that_stays_on_rsmlx_gets_no_warning() {
        for line in [
            "mpirun -n 2 app --mca pml ucx -envnone",
            "mpirun --mca pml ^ucx --mca btl ^openib -x FI_PROVIDER -x A=b app",
            "mpiexec -genv FI_PROVIDER rsMLX -genv FI_PROVIDER_PATH /a:+/p/librsmlx-fi.so app",
            "mpiexec -genvnone -genv FI_PROVIDER=rsmlx -genv FI_PROVIDER_PATH /p/ app",
            "env -u OTHER -- mpirun app -i",
            "env A=b app -i",
            "srun --export=all,A=b app",
            "mpirun_rsh -export -np 2 a b app",
            "mpirun --mca",
            "mpiexec -genv",
        ] {
            assert_eq!(warning_for(line, OnNode::WhereHarmless), None, "{line}");
        }
    }

    #[test]
    fn what_counts_as_a_bypass_depends_on_the_flag() {
        let modes = [OnNode::WhereHarmless, OnNode::Rsmlx, OnNode::Mpi];
        let on_node = Some("traffic within a node");
        for (option, expected) in [
            ("--mca pml ob1", [on_node, None, None]),
            ("--mca btl self,tcp", [Some("windows"), Some("windows"), Some("the job")]),
            ("-genv I_MPI_FABRICS shm:ofi", [on_node, on_node, None]),
            ("-genv MPIR_CVAR_NOLOCAL No", [None, on_node, None]),
        ] {
            let expected = expected.map(|it| Some(format!("`{option}` lets {} bypass rsmlx", it?)));
            assert_eq!(
                modes.map(|mode| warning_for(&format!("mpirun {option} app"), mode)),
                expected
            );
        }
    }
}
