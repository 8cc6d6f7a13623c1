//! The doctor's checks of RDMA ports and of locked memory.

use settings::Settings;
use verbs_device::{
    Choice, Error, LocalPort, NoPort, Pool, Port, Reason, Verdict, choose, locked_limit, survey,
};

use super::report::{Report, Status};
use crate::network;

/// Beyond what opening pins: enough for the RC buffers and a few large messages.
const HEADROOM_MIB: usize = 32;

const MEMLOCK: &str = "set memlock to unlimited in /etc/security/limits.conf, and \
                       LimitMEMLOCK=infinity in the unit of slurmd or sshd; then log in again";

/// Returns whether an endpoint would have a port.
pub fn check(report: &mut Report, settings: &Settings) -> bool {
    if !settings.transports.has_verbs() {
        report.add(Status::Note, "network", "FI_RSMLX_TRANSPORTS rules out ud and rc");
        return false;
    }
    let choice = choose(&survey(), &settings.into());
    for verdict in &choice.verdicts {
        let status = match verdict.reason {
            Reason::Chosen(_) | Reason::Outranked { .. } => Status::Ok,
            Reason::NotWanted => Status::Note,
            _ if choice.chosen.is_ok() => Status::Note,
            _ => Status::Warning,
        };
        report.add(status, &format!("port {}", verdict.name()), &verdict.reason);
    }
    let (status, why) = match &choice.chosen {
        Ok(_) => {
            check_names(report, settings, &choice);
            return check_ports(report, settings, &network::ports(&choice));
        }
        Err(why) if network::lacks_adapter(&choice) => (Status::Note, why.to_string()),
        Err(NoPort::NoAdapter(why)) => (Status::Warning, format!("{why}, {}", network::HIDDEN)),
        Err(why @ NoPort::NotFound { .. }) => (Status::Warning, why.to_string()),
        Err(NoPort::Unusable(_)) => (Status::Warning, "no RDMA port is usable".into()),
    };
    report.add(status, "network", why);
    let text = format!("`ulimit -l` is {}, and only an adapter needs any", locked_limit());
    report.add(Status::Note, "locked memory", text);
    false
}

/// A list with one good name works, so a mistake in another would go unnoticed.
fn check_names(report: &mut Report, settings: &Settings, choice: &Choice) {
    for device in &settings.device {
        let is_named = |it: &Verdict| {
            it.device.eq_ignore_ascii_case(&device.name)
                && it.port.zip(device.port).is_none_or(|(a, b)| a == b)
        };
        if !choice.verdicts.iter().any(is_named) {
            let text = format!("FI_RSMLX_DEVICE names {device}, which this host does not have");
            report
                .add(Status::Warning, "settings", text)
                .remedy("compare it with the ports above, unless it is meant for other hosts");
        }
    }
}

/// Returns whether the first one opens, without which an endpoint uses none.
fn check_ports(report: &mut Report, settings: &Settings, ports: &[LocalPort]) -> bool {
    // They stay open, so that the headroom is on top of what they have pinned.
    let opened: Vec<_> = ports.iter().map(|port| network::open_port(settings, port)).collect();
    for (port, opened) in ports.iter().zip(&opened) {
        let speed = f64::from(port.megabits) / 1000.0;
        match opened {
            Ok(_) => report.add(Status::Ok, "network", format!("{port} opens, at {speed} Gb/s")),
            Err(error) => report.add(Status::Warning, "network", error),
        };
    }
    let limit = format!("`ulimit -l` is {}", locked_limit());
    match Port::open(&ports[0]).and_then(|port| Pool::new(&port, HEADROOM_MIB, 1 << 20)) {
        Ok(_) => {
            let text = format!("{limit}, and {HEADROOM_MIB} MiB can be pinned for large messages");
            report.add(Status::Ok, "locked memory", text);
        }
        Err(Error::LockedMemory { .. }) => {
            let effect = match opened.iter().all(Result::is_ok) {
                true => "large messages will be copied, and busy peers may get no RC connection",
                false => "too little for the adapter's buffers",
            };
            report
                .add(Status::Warning, "locked memory", format!("{limit}: {effect}"))
                .remedy(MEMLOCK);
        }
        Err(error) => _ = report.add(Status::Warning, "locked memory", format!("{limit}: {error}")),
    }
    opened[0].is_ok()
}
