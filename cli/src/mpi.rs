//! Recognising an MPI by its launcher.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Intel,
    /// MVAPICH too, which reads the same variables.
    Mpich,
    OpenMpi {
        major: u32,
    },
}

#[derive(Clone, Debug)]
pub struct Mpi {
    pub kind: Kind,
    /// With its version.
    pub name: String,
    /// Where the launcher really is.
    pub bin: PathBuf,
    /// The device of an MPICH that was built without libfabric.
    pub foreign_device: Option<String>,
}

impl Mpi {
    /// The MPI of the first launcher in `command`, which may follow a wrapper such as `time`.
    pub fn of_command(command: &[OsString]) -> Option<Self> {
        Self::of_launcher(Path::new(&command[launcher_position(command)?]))
    }

    pub fn on_path() -> Option<Self> {
        Self::of_launcher(Path::new("mpiexec"))
    }

    fn of_launcher(launcher: &Path) -> Option<Self> {
        let launcher = which::which(launcher).ok()?;
        let bin = launcher.canonicalize().ok()?.parent()?.to_owned();
        // Intel's `mpirun` is a script that works only once its folder is on PATH.
        let banner = |program: &Path| output(Command::new(program).arg("--version"));
        let (kind, name) = recognise(&banner(&launcher))
            .or_else(|| recognise(&banner(&bin.join("mpiexec.hydra"))))?;
        let mut mpi = Self { kind, name, bin, foreign_device: None };
        if kind == Kind::Mpich {
            mpi.refine(&output(&mut Command::new(mpi.bin.join("mpichversion"))));
        }
        Some(mpi)
    }

    /// The launcher is the same in all of MPICH's kin, and `mpichversion` tells them apart.
    fn refine(&mut self, mpichversion: &str) {
        let field = |label| {
            let (family, value) = mpichversion.lines().find_map(|line| line.split_once(label))?;
            Some((family, value.trim()))
        };
        if let Some((family, version)) = field(" Version:") {
            self.name = format!("{family} {version}");
        }
        let device = field(" Device:").map(|(_, device)| device.to_owned());
        self.foreign_device = device.filter(|device| !device.contains("ofi"));
    }

    pub fn prefix(&self) -> &Path {
        self.bin.parent().unwrap_or(&self.bin)
    }

    /// Why no setting can make this MPI use rsmlx.
    pub fn obstacle(&self) -> Option<String> {
        self.foreign_device.as_ref().map(|device| {
            format!(
                "{} in {} was built for {device} and cannot use libfabric: use a build with \
                 --with-device=ch4:ofi",
                self.name,
                self.bin.display()
            )
        })
    }
}

pub fn launcher_position(command: &[OsString]) -> Option<usize> {
    command.iter().position(|word| {
        let stem = Path::new(word).file_stem().and_then(|stem| stem.to_str());
        matches!(stem, Some("mpirun" | "mpiexec" | "orterun" | "mpirun_rsh"))
    })
}

fn output(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output();
    output.map_or(String::new(), |output| String::from_utf8_lossy(&output.stdout).into_owned())
}

fn recognise(banner: &str) -> Option<(Kind, String)> {
    let word_after = |label| banner.split_once(label)?.1.split_whitespace().next();
    if banner.contains("Intel(R) MPI") {
        return Some((Kind::Intel, format!("Intel MPI {}", word_after("Version")?)));
    }
    if banner.starts_with("HYDRA") {
        return Some((Kind::Mpich, format!("MPICH {}", word_after("Version:")?)));
    }
    let version = word_after("(Open MPI)").or_else(|| word_after("(OpenRTE)"))?;
    let major = version.split('.').next()?.parse().ok()?;
    Some((Kind::OpenMpi { major }, format!("Open MPI {version}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn older_launchers_are_recognised_and_strangers_are_not() {
        let kind = |banner| recognise(banner).map(|(kind, _)| kind);
        assert_eq!(kind("mpiexec (OpenRTE) 4.1.4\n"), Some(Kind::OpenMpi { major: 4 }));
        assert_eq!(
            kind("Intel(R) MPI Library for Linux* OS, Version 2019 Update 4"),
            Some(Kind::Intel)
        );
        assert_eq!(kind("slurm 23.02"), None);
    }

    #[test]
    fn an_mpich_without_libfabric_is_an_obstacle() {
        let mut mpi =
            Mpi { kind: Kind::Mpich, name: String::new(), bin: "/x".into(), foreign_device: None };
        mpi.refine("MVAPICH Version:  4.1\nMVAPICH Device:  ch4:ucx ofi\n");
        assert_eq!((mpi.name.as_str(), mpi.obstacle()), ("MVAPICH 4.1", None));
        mpi.refine("MPICH Version:    \t4.0.2\nMPICH Device:    \tch4:ucx\n");
        assert!(mpi.obstacle().unwrap().starts_with("MPICH 4.0.2 in /x was built for ch4:ucx"));
    }

    #[test]
    fn the_launcher_may_follow_a_wrapper() {
        let position =
            |line: &str| launcher_position(&Vec::from_iter(line.split(' ').map(Into::into)));
        assert_eq!(position("time -v /opt/bin/mpiexec.hydra -n 2 ./mpirun"), Some(2));
        assert_eq!(position("srun ./mpirunner"), None);
    }
}
