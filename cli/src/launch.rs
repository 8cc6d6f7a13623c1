//! `rsmlx run` and `rsmlx env`.
//!
//! `run` becomes the command, so its streams, signals and exit status are the command's own.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Result, anyhow, bail};

use crate::environment::{ENV_LIST, Environment, OnNode};
use crate::mpi::{Mpi, launcher_position};
use crate::{complain, plugin};

fn environment(command: &[OsString], on_node: OnNode) -> Result<Environment> {
    let plugin = plugin::find()?;
    let Some(mpi) = Mpi::of_command(command) else {
        let likely = Mpi::on_path();
        if let Some(obstacle) = likely.as_ref().and_then(Mpi::obstacle) {
            eprintln!("rsmlx warning: {obstacle}");
        }
        return Ok(Environment::for_job(&plugin, likely.as_ref(), false, on_node));
    };
    if let Some(obstacle) = mpi.obstacle() {
        bail!(obstacle);
    }
    Ok(Environment::for_job(&plugin, Some(&mpi), true, on_node))
}

/// Returns only if `command` could not be started, with the statuses that env(1) has for that.
pub fn run(command: &[OsString], on_node: OnNode) -> ExitCode {
    let Ok(mut environment) = environment(command, on_node).inspect_err(complain) else {
        return ExitCode::from(125);
    };
    let mut command = command.to_vec();
    forward_by_option(&mut command, &mut environment);
    let mut job = Command::new(&command[0]);
    for (name, value) in environment.0 {
        match value {
            Some(value) => job.env(name, value),
            None => job.env_remove(name),
        };
    }
    let error = job.args(&command[1..]).exec();
    complain(&anyhow!("cannot run {:?}: {error}", command[0]));
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

/// Open MPI before 5 refuses to mix `-x` with its list of variables, so a command that uses the
/// option gets ours the same way.
fn forward_by_option(command: &mut Vec<OsString>, environment: &mut Environment) {
    if let Some(launcher) = launcher_position(command)
        && command[launcher..].iter().any(|word| word == "-x")
        && let Some(Some(list)) = environment.0.get_mut(ENV_LIST).map(Option::take)
    {
        let list = list.to_string_lossy();
        let options = list.split(';').flat_map(|name| ["-x", name]).map(OsString::from);
        command.splice(launcher + 1..launcher + 1, options);
    }
}

pub fn print(command: &[OsString], on_node: OnNode) -> Result<()> {
    let mut script = Vec::new();
    for (name, value) in environment(command, on_node)?.0 {
        match value {
            Some(value) => {
                write!(script, "export {name}=")?;
                script.extend(shlex::bytes::try_quote(value.as_encoded_bytes())?.iter());
                writeln!(script)?;
            }
            None => writeln!(script, "unset {name}")?,
        }
    }
    Ok(io::stdout().write_all(&script)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_that_forwards_by_option_gets_our_variables_by_option() {
        let words = |line: &str| Vec::from_iter(line.split(' ').map(OsString::from));
        for (line, expected, listed) in [
            ("time mpirun -x A app", "time mpirun -x FI_A -x FI_B -x A app", false),
            ("bash -x mpirun app", "bash -x mpirun app", true),
        ] {
            let mut environment = Environment([(ENV_LIST, Some("FI_A;FI_B".into()))].into());
            let mut command = words(line);
            forward_by_option(&mut command, &mut environment);
            assert_eq!(command, words(expected));
            assert_eq!(environment.0[ENV_LIST].is_some(), listed);
        }
    }
}
