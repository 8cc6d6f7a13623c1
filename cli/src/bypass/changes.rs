//! What happens to a job's variables between `rsmlx run` and the ranks: the options of launchers
//! and of wrappers such as `env`, and the files that launchers read.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::mpi::{Kind, Mpi, is_launcher};

/// Files may name files, and a shell's command may start a shell.
const DEEPEST: u32 = 4;

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Set(String, String),
    Drop(Vec<String>),
    KeepOnly(Vec<String>),
}

pub struct Change {
    /// The words that make it, and their file if they have one.
    pub origin: String,
    pub action: Action,
}

#[derive(Default)]
pub struct Changes {
    pub all: Vec<Change>,
}

/// Whose arguments are being read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Program {
    Launcher,
    Srun,
    Env,
    Shell,
    Other,
}

impl Changes {
    pub fn of_job(command: &[OsString], mpi: Option<&Mpi>) -> Self {
        let mut changes = Self::default();
        let words: Vec<_> =
            command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        Reader { changes: &mut changes, file: None, depth: 0 }.read(&words, Program::Other);
        changes.add_forwarding_variables(&words, mpi);
        if let Some(mpi) = mpi {
            changes.add_standing_files(mpi);
        }
        changes
    }

    /// The variables that tell a launcher what to pass on.
    fn add_forwarding_variables(&mut self, words: &[String], mpi: Option<&Mpi>) {
        let mut reader = Reader { changes: self, file: None, depth: 0 };
        let own = match mpi.map(|mpi| mpi.kind) {
            Some(Kind::Intel) => Some("I_MPI_HYDRA_ENV"),
            Some(Kind::Mpich) => Some("HYDRA_ENV"),
            Some(Kind::OpenMpi { .. }) => Some("OMPI_MCA_mca_base_env_list"),
            None => None,
        };
        let by_srun = !words.iter().any(|it| is_launcher(it) || it.starts_with("--export"));
        for name in own.into_iter().chain(by_srun.then_some("SLURM_EXPORT_ENV")) {
            if let Ok(value) = env::var(name) {
                reader.assign(&[format!("{name}={value}")], name, &value);
            }
        }
    }

    /// The files that the MPI reads without being asked.
    fn add_standing_files(&mut self, mpi: &Mpi) {
        let home = env::home_dir().unwrap_or_default();
        let files = match mpi.kind {
            Kind::Intel => vec![
                mpi.prefix().join("intel64/etc/mpiexec.conf"),
                home.join(".mpiexec.conf"),
                "mpiexec.conf".into(),
            ],
            // Hydra reads the first that it finds.
            Kind::Mpich => (env::var_os("HYDRA_CONFIG_FILE").map(PathBuf::from).into_iter())
                .chain([
                    home.join(".mpiexec.hydra.conf"),
                    mpi.prefix().join("etc/mpiexec.hydra.conf"),
                ])
                .filter(|file| file.is_file())
                .take(1)
                .collect(),
            Kind::OpenMpi { .. } => Vec::new(),
        };
        for file in files {
            Reader { changes: self, file: None, depth: 0 }.read_file(&file, Program::Launcher);
        }
        // The variables of `run` outrank an ordinary file, but it sets none of these.
        let ours_to_keep =
            |name: &str| name.ends_with("_provider_exclude") || name.contains("env_list");
        for it in mpi.ompi_info().from_files.iter().filter(|it| it.forced || ours_to_keep(&it.name))
        {
            let mut reader = Reader { changes: self, file: Some(&it.file), depth: 0 };
            let words = [format!("{} = {}", it.name, it.value)];
            reader.assign(&words, &format!("OMPI_MCA_{}", it.name), &it.value);
        }
    }
}

struct Reader<'a> {
    changes: &'a mut Changes,
    file: Option<&'a Path>,
    depth: u32,
}

impl Reader<'_> {
    fn read(&mut self, mut words: &[String], mut program: Program) {
        // The number of values of an unknown option cannot be known, so one is assumed.
        let (mut after_option, mut launched) = (false, program == Program::Launcher);
        while let Some(word) = words.first() {
            let taken = self.option(words, program);
            if taken == 0 && !word.starts_with('-') {
                let name = Path::new(word).file_name().and_then(|name| name.to_str());
                match (word.split_once('='), name.unwrap_or_default()) {
                    (Some((name, value)), _) => self.assign(&words[..1], name, value),
                    (_, ":") if launched => program = Program::Launcher,
                    (_, "env") => program = Program::Env,
                    (_, "sh" | "bash" | "dash" | "zsh") if !after_option => {
                        program = Program::Shell
                    }
                    _ if after_option && program != Program::Other && !is_launcher(word) => {}
                    (_, "srun") if !launched => program = Program::Srun,
                    (_, name) if is_launcher(word) && !launched => {
                        (program, launched) = (Program::Launcher, true);
                        if name == "mpirun_rsh" && !words.iter().any(|it| it.starts_with("-export"))
                        {
                            self.add(&words[..1], Action::KeepOnly(Vec::new()));
                        }
                    }
                    _ => program = Program::Other,
                }
            }
            after_option = taken == 0 && word.starts_with('-') && !word.contains('=');
            words = &words[taken.max(1)..];
        }
    }

    /// Reads the option that `words` start with, and returns how many it takes: 0 if it is unknown.
    fn option(&mut self, words: &[String], program: Program) -> usize {
        use Program::*;
        let Some(option) = words[0].strip_prefix('-') else { return 0 };
        let option = option.trim_start_matches('-');
        // The first value may be joined to the option.
        let (option, joined) =
            option.split_once('=').map_or((option, None), |it| (it.0, Some(it.1)));
        let mut values = joined.into_iter().chain(words[1..].iter().map(String::as_str));
        let (first, second) =
            (values.next().unwrap_or_default(), values.next().unwrap_or_default());
        let with =
            |values: usize| &words[..words.len().min(1 + values - usize::from(joined.is_some()))];
        let names = || first.split(',').map(|name| name.trim().to_owned()).collect();

        let (taken, action) = match (program, option) {
            (Launcher, "x" | "env" | "genv") if first.contains('=') => {
                (with(1), first.split_once('=').map(|(name, value)| set(name, value)))
            }
            (Launcher, "x") => (with(1), None),
            (Launcher, "env" | "genv") => (with(2), Some(set(first, second))),
            (Launcher, "mca" | "gmca" | "omca" | "gomca") => {
                (with(2), Some(set(&format!("OMPI_MCA_{first}"), second)))
            }
            (Launcher, "launch-agent") => (with(1), Some(set("OMPI_MCA_orte_launch_agent", first))),
            (Launcher, "prtemca" | "pmixmca" | "gpmixmca") => (with(2), None),
            (Launcher, "envnone" | "genvnone") | (Env, "" | "i" | "ignore-environment") => {
                // `env --` only ends its options.
                (&words[..1], (words[0] != "--").then(|| Action::KeepOnly(Vec::new())))
            }
            (Launcher, "envlist" | "genvlist") => (with(1), Some(Action::KeepOnly(names()))),
            (Launcher, "envexcl" | "genvexcl") | (Env, "u" | "unset") => {
                (with(1), Some(Action::Drop(names())))
            }
            (Srun, "export") => (with(1), Some(set("SLURM_EXPORT_ENV", first))),
            (Launcher, "configfile" | "app") => {
                self.read_file(Path::new(first), Launcher);
                (with(1), None)
            }
            (Launcher, "tune") => {
                first.split(',').for_each(|file| self.read_file(Path::new(file), Launcher));
                (with(1), None)
            }
            (Shell, flags) if flags.ends_with('c') && !words[0].starts_with("--") => {
                self.read_text(first, self.file, Other);
                (with(1), None)
            }
            _ => return 0,
        };
        match action {
            Some(Action::Set(name, value)) => self.assign(taken, &name, &value),
            Some(action) => self.add(taken, action),
            None => {}
        }
        taken.len()
    }

    /// A variable's new value, which for some variables is a list of further changes.
    fn assign(&mut self, words: &[String], name: &str, value: &str) {
        let items = |comma| value.split(comma).map(str::trim);
        let mut assignments = |comma| {
            for (name, value) in items(comma).filter_map(|item| item.split_once('=')) {
                self.add(words, set(name, value));
            }
        };
        match name {
            "OMPI_MCA_mca_base_env_list" | "OMPI_MCA_mca_base_env_list_internal" => {
                assignments(';')
            }
            "SLURM_EXPORT_ENV" => {
                assignments(',');
                if !items(',').any(|item| item.is_empty() || item.eq_ignore_ascii_case("all")) {
                    self.add(words, Action::KeepOnly(items(',').map(String::from).collect()));
                }
            }
            "HYDRA_ENV" | "I_MPI_HYDRA_ENV" if value.trim().eq_ignore_ascii_case("none") => {
                self.add(words, Action::KeepOnly(Vec::new()));
            }
            _ => self.add(words, set(name, value)),
        }
    }

    /// A file that cannot be read is the launcher's to report. A pipe is left for it to read.
    fn read_file(&mut self, file: &Path, program: Program) {
        if file.is_file()
            && let Ok(text) = fs::read_to_string(file)
        {
            self.read_text(&text, Some(file), program);
        }
    }

    fn read_text(&mut self, text: &str, file: Option<&Path>, program: Program) {
        if self.depth < DEEPEST {
            let mut reader = Reader { changes: self.changes, file, depth: self.depth + 1 };
            for line in text.replace("\\\n", " ").lines() {
                let words = shlex::split(line).unwrap_or_default();
                // In a shell, a semicolon ends a command without any space before it.
                for command in words.split_inclusive(|word| word.ends_with(';')) {
                    let command = command.iter().map(|word| word.trim_end_matches(';').to_owned());
                    reader.read(&command.collect::<Vec<_>>(), program);
                }
            }
        }
    }

    fn add(&mut self, words: &[String], action: Action) {
        let words: String = words.join(" ").escape_debug().collect();
        let origin = match self.file {
            Some(file) => format!("`{words}` in {}", file.to_string_lossy().escape_debug()),
            None => format!("`{words}`"),
        };
        self.changes.all.push(Change { origin, action });
    }
}

fn set(name: &str, value: &str) -> Action {
    Action::Set(name.to_owned(), value.to_owned())
}
