//! The doctor's checks of RDMA ports and of locked memory.

use settings::Settings;
use verbs_device::{Error, LocalPort, NoPort, Pool, Port, Reason, choose, locked_limit, survey};

use super::report::{Report, Status};
use crate::network;

/// Beyond what opening pins: enough for the RC buffers and a few large messages.
const HEADROOM_MIB: usize = 32;

const MEMLOCK: &str = "set memlock to unlimited in /etc/security/limits.conf, and \
                       LimitMEMLOCK=infinity in the unit of slurmd or sshd; then log in again";

/// Returns whether an endpoint would have a port.
pub fn check(report: &mut Report, settings: &Settings) -> bool {
    if !settings.transports.ud && !settings.transports.rc {
        report.add(Status::Note, "network", "FI_RSMLX_TRANSPORTS rules out ud and rc");
        return false;
    }
    let choice = choose(&survey(), &settings.into());
    for verdict in &choice.verdicts {
        let status = match verdict.reason {
            Reason::Chosen(_) => Status::Ok,
            Reason::NotWanted => Status::Note,
            _ if choice.chosen.is_ok() => Status::Note,
            _ => Status::Warning,
        };
        report.add(status, &format!("port {}", verdict.name()), &verdict.reason);
    }
    let (status, why) = match choice.chosen {
        Ok(port) => return check_port(report, settings, &port),
        Err(why @ NoPort::NoAdapter(_)) => (Status::Note, why.to_string()),
        Err(why @ NoPort::NotFound { .. }) => (Status::Warning, why.to_string()),
        Err(NoPort::Unusable(_)) => (Status::Warning, "no RDMA port is usable".into()),
    };
    report.add(status, "network", format!("{why}, so jobs must stay on this host"));
    let text = format!("`ulimit -l` is {}, and only an adapter needs any", locked_limit());
    report.add(Status::Note, "locked memory", text);
    false
}

fn check_port(report: &mut Report, settings: &Settings, port: &LocalPort) -> bool {
    // It stays open, so that the headroom is on top of what it has pinned.
    let opened = network::open(settings);
    match &opened {
        Ok(_) => {
            let speed = f64::from(port.megabits) / 1000.0;
            report.add(Status::Ok, "network", format!("{port} opens, at {speed} Gb/s"))
        }
        Err(error) => report.add(Status::Warning, "network", error),
    };
    let limit = format!("`ulimit -l` is {}", locked_limit());
    match Port::open(port).and_then(|port| Pool::new(&port, HEADROOM_MIB, 1 << 20)) {
        Ok(_) => {
            let text = format!("{limit}, and {HEADROOM_MIB} MiB can be pinned for large messages");
            report.add(Status::Ok, "locked memory", text);
        }
        Err(Error::LockedMemory { .. }) => {
            let effect = match opened {
                Ok(_) => "large messages will be copied, and busy peers may get no RC connection",
                Err(_) => "too little for the adapter's buffers",
            };
            report
                .add(Status::Warning, "locked memory", format!("{limit}: {effect}"))
                .remedy(MEMLOCK);
        }
        Err(error) => _ = report.add(Status::Warning, "locked memory", format!("{limit}: {error}")),
    }
    opened.is_ok()
}
