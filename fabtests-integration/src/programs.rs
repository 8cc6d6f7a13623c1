//! The C programs of `mpi/` and `api/`, compiled when a test first needs them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use crate::workspace::{installed, prepare, root, script, target};

const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");

/// An MPI that `ci/setup` can install.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    Intel,
    Mpich,
    OpenMpi,
    /// Debian's Open MPI 4.1.
    OpenMpi4,
    Mvapich,
}

impl Mpi {
    pub const ALL: [Self; 5] =
        [Self::Intel, Self::Mpich, Self::OpenMpi, Self::OpenMpi4, Self::Mvapich];

    /// Its name in `ci/setup` and `ci/mpi`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Intel => "impi",
            Self::Mpich => "mpich",
            Self::OpenMpi => "ompi",
            Self::OpenMpi4 => "ompi4",
            Self::Mvapich => "mvapich",
        }
    }

    /// Compiles `mpi/NAME.c` against this MPI.
    pub fn program(self, name: &str) -> PathBuf {
        let source = Path::new(PACKAGE).join(format!("mpi/{name}.c"));
        prepare(Command::new(script("mpicc")).arg(self.name()).arg(source)).into()
    }
}

/// Compiles `api/NAME.c`, with every C file of `api/support/`, against libfabric 2.1.
///
/// The program finds that core by its run path, so `LD_LIBRARY_PATH` can give it a later one.
pub fn api_program(name: &str) -> PathBuf {
    // Tests in one process share the temporary file's name.
    static COMPILING: Mutex<()> = Mutex::new(());
    let _one_at_a_time = COMPILING.lock().unwrap_or_else(PoisonError::into_inner);

    let api = Path::new(PACKAGE).join("api");
    let has_extension = |path: &PathBuf, wanted| path.extension().is_some_and(|it| it == wanted);
    let mut inputs = files_in(&api.join("support"));
    // `budget.c` includes the benchmarks' headers.
    inputs.extend(files_in(&root().join("bench")).into_iter().filter(|it| has_extension(it, "h")));
    inputs.insert(api.join(format!("{name}.c")));

    let libfabric = installed("fabtests");
    let program = target().join("api").join(name);
    let built = modified(&program);
    if inputs.iter().all(|input| modified(input).is_some_and(|changed| Some(changed) < built)) {
        return program;
    }

    let unfinished = program.with_extension(process::id().to_string());
    fs::create_dir_all(program.parent().expect("it is under target")).expect("target is writable");
    prepare(
        Command::new("cc")
            .args(["-std=gnu11", "-D_GNU_SOURCE=", "-O2", "-g", "-Wall", "-Wextra", "-Werror"])
            .args([Path::new("-isystem"), &libfabric.join("include")])
            .args([Path::new("-o"), &unfinished])
            .args(inputs.iter().filter(|input| has_extension(input, "c")))
            .arg(format!("-L{}/lib", libfabric.display()))
            .arg(format!("-Wl,--enable-new-dtags,-rpath,{}/lib", libfabric.display()))
            .args(["-pthread", "-lfabric", "-lm"]),
    );
    fs::rename(unfinished, &program).expect("the compiler wrote the program");
    program
}

fn files_in(folder: &Path) -> BTreeSet<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|metadata| metadata.modified()).ok()
}
