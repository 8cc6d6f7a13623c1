//! What the adapter reports by itself: failed queue pairs, a new address, or its own end.

use std::time::{Duration, Instant};

use transport::Fault;
use verbs_device::{Event, Port};

use super::{Adapter, TOLD};

/// How long the kernel's answers about the port are trusted, since it is slow to give them.
const EXAMINE_INTERVAL: Duration = Duration::from_millis(250);

/// What the protocol has to hear of.
#[derive(Clone, Copy)]
pub enum Change {
    None,
    /// Our address has changed, or the way to every peer has.
    Moved,
    Died,
}

pub struct Health {
    /// The port as it was when it was opened, which is how it stands in our address.
    first: Port,
    /// When it was last found to have no address that we can use.
    unaddressed: Option<Instant>,
    /// When it was last examined, and whether it was active.
    examined: Option<(Instant, bool)>,
    pub is_dead: bool,
}

impl Health {
    pub fn new(first: &Port) -> Self {
        Self { first: first.clone(), unaddressed: None, examined: None, is_dead: false }
    }

    #[inline]
    pub fn has_no_address(&self) -> bool {
        self.unaddressed.is_some()
    }

    /// Why the port can carry nothing.
    pub fn fault(&mut self, port: &Port) -> Option<Fault> {
        if self.is_dead {
            return Some(Fault::AdapterFailed);
        }
        self.examined.take_if(|(when, _)| when.elapsed() > EXAMINE_INTERVAL);
        let (_, active) = self.examined.get_or_insert_with(|| (Instant::now(), port.is_active()));
        if *active { self.unaddressed.map(|_| Fault::Readdressed) } else { Some(Fault::PortDown) }
    }
}

impl Adapter {
    /// Acts on all events that wait. It makes a system call.
    pub fn take_events(&mut self) -> Change {
        let mut may_have_moved = false;
        while let Some(event) = self.port.next_event().filter(|_| !self.is_dead()) {
            match event {
                Event::PortDown | Event::PortUp => {
                    log::info!("{}: {event:?}", self.port.local());
                    self.health.examined = None;
                    may_have_moved |= event == Event::PortUp;
                }
                Event::Readdressed => may_have_moved = true,
                Event::QueuePairFailed(number) if number == self.receiver.number() => {
                    self.receiver.fail(&"the adapter has failed it");
                }
                Event::QueuePairFailed(number) if Some(number) == self.sender.number() => {
                    self.sender.fail(&"the adapter has failed it");
                }
                Event::QueuePairFailed(number) => self.rc.on_failure(number, false),
                Event::LastReceive(number) => self.rc.on_failure(number, true),
                Event::Fatal => return Change::Died,
            }
        }
        if may_have_moved { self.follow_address() } else { Change::None }
    }

    /// An address can come back a moment after the event that tells of it.
    pub(super) fn look_for_address(&mut self, now: Instant) -> Change {
        let is_due = self.health.unaddressed.is_some_and(|when| now >= when + EXAMINE_INTERVAL);
        if is_due { self.follow_address() } else { Change::None }
    }

    fn follow_address(&mut self) -> Change {
        let (old, new) = (self.port.local().clone(), self.health.first.readdressed());
        let was_gone = self.health.unaddressed.take().is_some();
        let Some(port) = new else {
            if !was_gone {
                log::warn!("{old} has lost its LID, GID or partition key");
            }
            self.health.unaddressed = Some(Instant::now());
            return Change::None;
        };
        let new = port.local();
        if *new == old && !was_gone {
            return Change::None;
        }
        if new.address != old.address {
            log::error!(
                "the LID or GID of {old} has changed, and it is now ({}). {TOLD}",
                new.address
            );
        }
        let has_moved_key = new.pkey_index != old.pkey_index;
        self.port = port;
        self.sender.fail(&"the port's address has changed");
        self.routes.renew();
        self.sender.repair(&self.port, &self.cq);
        if has_moved_key {
            self.receiver.fail(&"the partition table has changed");
        }
        Change::Moved
    }

    /// Stops using an adapter that has died. False if that has been done already.
    pub fn mark_dead(&mut self) -> bool {
        self.sender.fail(&"the adapter has died");
        !std::mem::replace(&mut self.health.is_dead, true)
    }
}
