//! The remote ports that we know. All peers behind one port share its address handle, which is
//! made for the first packet and kept until the endpoint closes.

use std::time::{Duration, Instant};

use platform::heap;
use rustc_hash::FxHashMap;
use transport::Fault;
use verbs_device::{AddressHandle, Port, PortAddress};

use crate::packet::Location;
use crate::protocol::Route;

/// Failing to make a handle can block for a second, so it is not tried for every packet.
const RETRY: Duration = Duration::from_secs(2);

struct Known {
    address: PortAddress,
    path: verbs_device::Route,
    handle: Option<AddressHandle>,
    failed: Option<(Instant, Fault)>,
}

#[derive(Default)]
pub struct Routes {
    known: Vec<Known>,
    /// `None` for a port that we cannot reach, and have said so.
    places: FxHashMap<PortAddress, Option<u32>>,
}

impl Routes {
    pub fn find(&mut self, port: &Port, to: &Location) -> Result<Route, Fault> {
        let address = PortAddress::parse(&to.port).ok().flatten().ok_or(Fault::BadAddress)?;
        if !self.places.contains_key(&address) {
            let reserved = self.places.try_reserve(1).and(self.known.try_reserve(1));
            reserved.ok().filter(|()| heap::has_room()).ok_or(Fault::Exhausted)?;
        }
        let place = self.places.entry(address).or_insert_with(|| {
            let path = verbs_device::route(port.local(), &address);
            let path = path.inspect_err(|mismatch| log::error!("{mismatch}")).ok()?;
            self.known.push(Known { address, path, handle: None, failed: None });
            Some(self.known.len() as u32 - 1)
        });
        let port = place.ok_or(Fault::Unreachable)?;
        let mtu = self.known[port as usize].path.mtu.bytes() as u16;
        Ok(Route { port, queue_pair: to.queue_pair.get(), mtu })
    }

    #[inline(always)]
    pub fn handle(&mut self, port: &Port, route: Route) -> Option<&AddressHandle> {
        let known = &mut self.known[route.port as usize];
        if known.handle.is_none() {
            known.resolve(port);
        }
        known.handle.as_ref()
    }

    #[inline(always)]
    pub fn known_handle(&self, route: Route) -> Option<&AddressHandle> {
        self.known.get(route.port as usize)?.handle.as_ref()
    }

    pub fn path(&self, route: Route) -> &verbs_device::Route {
        &self.known[route.port as usize].path
    }

    pub fn address(&self, route: Route) -> &PortAddress {
        &self.known[route.port as usize].address
    }

    /// Why there is no address handle, if making one has failed.
    pub fn failure(&self, route: Route) -> Option<Fault> {
        self.known[route.port as usize].failed.map(|(_, cause)| cause)
    }
}

impl Known {
    #[cold]
    fn resolve(&mut self, port: &Port) {
        if self.failed.is_some_and(|(when, _)| when.elapsed() < RETRY) {
            return;
        }
        match AddressHandle::new(port, &self.path) {
            Ok(handle) => (self.handle, self.failed) = (Some(handle), None),
            Err(error) => {
                log::warn!("no way yet from {} to ({}): {error}", port.local(), self.address);
                self.failed = Some((Instant::now(), error.fault()));
            }
        }
    }
}
