//! An adapter that only writes down what it is asked to send, and checks how it is used.

use slab::Slab;
use transport::{Fault, Peer, Token};
use verbs_backend::packet::{Card, Header, LinkEnd, Location};
use verbs_backend::protocol::{Full, LinkId, Route, Wire};
use zerocopy::IntoBytes;

/// What each carrier's send queue takes between two polls.
const SEND_QUEUE: u32 = 48;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Carrier {
    Ud,
    /// Between two queue pairs.
    Rc {
        from: u32,
        to: u32,
        sender: usize,
    },
}

struct Link {
    peer: Peer,
    queue_pair: u32,
    /// The place and the queue pair at the other end.
    joined: Option<(usize, u32)>,
    severed: bool,
}

#[derive(Default)]
pub struct SimWire {
    pub outbox: Vec<(usize, Carrier, Vec<u8>)>,
    pub was_full: bool,
    /// The port is down.
    pub down: bool,
    /// No RC queue pair can be made.
    pub exhausted: bool,
    place: usize,
    mtu: u16,
    slots: usize,
    links: Slab<Link>,
    queue_pairs: u32,
    room: [u32; 2],
}

impl SimWire {
    pub fn new(mtu: u16, slots: usize) -> Self {
        Self { mtu, slots, ..Self::default() }
    }

    pub fn drain_queues(&mut self, place: usize) {
        (self.place, self.room, self.was_full) = (place, [SEND_QUEUE; 2], false);
    }

    fn link(&mut self, queue_pair: u32) -> Option<&mut Link> {
        self.links.iter_mut().map(|(_, link)| link).find(|link| link.queue_pair == queue_pair)
    }

    pub fn links(&self) -> usize {
        self.links.len()
    }

    pub fn owner(&mut self, queue_pair: u32) -> Option<Peer> {
        self.link(queue_pair).map(|link| link.peer)
    }

    /// Once a connection has lost a packet, it delivers no later one.
    pub fn is_severed(&mut self, queue_pair: u32, now: bool) -> bool {
        self.link(queue_pair).is_none_or(|link| {
            link.severed |= now;
            link.severed
        })
    }

    pub fn accepts(&mut self, to: u32, from: u32) -> bool {
        self.link(to).is_some_and(|link| {
            let (_, joined) =
                link.joined.expect("nothing is sent to a queue pair that is not ready");
            assert_eq!(joined, from, "the ends of a connection name each other");
            true
        })
    }

    fn take_room(&mut self, full: Full) -> Result<(), Full> {
        let room = &mut self.room[full as usize];
        self.was_full |= *room == 0;
        *room = room.checked_sub(1).ok_or(full)?;
        Ok(())
    }
}

impl Wire for SimWire {
    fn route(&mut self, to: &Location) -> Result<Route, Fault> {
        let mtu = self.mtu.min(u16::from_le_bytes([to.port[0], to.port[1]]));
        Ok(Route { port: 0, queue_pair: to.queue_pair.get(), mtu })
    }

    fn send_ud(
        &mut self,
        route: Route,
        header: &Header,
        card: Option<&Card>,
        body: &[u8],
    ) -> Result<(), Full> {
        self.take_room(Full::Ud)?;
        let packet = [header.as_bytes(), card.map_or(&[], Card::as_bytes), body].concat();
        assert!(packet.len() <= route.mtu.into() || route.mtu < 256, "a datagram fits the MTU");
        self.outbox.push((route.queue_pair as usize, Carrier::Ud, packet));
        Ok(())
    }

    fn send_rc(&mut self, link: LinkId, header: &Header, body: &[u8]) -> Result<(), Full> {
        self.take_room(Full::Rc)?;
        let link = &self.links[link.into()];
        let (place, to) = link.joined.expect("only a connected queue pair sends");
        let carrier = Carrier::Rc { from: link.queue_pair, to, sender: self.place };
        self.outbox.push((place, carrier, [header.as_bytes(), body].concat()));
        Ok(())
    }

    fn open_link(&mut self, peer: Peer) -> Result<(LinkId, LinkEnd), Fault> {
        assert!(self.links.len() < self.slots, "the pool is bounded");
        if self.exhausted {
            return Err(Fault::LockedMemory);
        }
        self.queue_pairs += 1;
        let queue_pair = self.queue_pairs;
        let link = self.links.insert(Link { peer, queue_pair, joined: None, severed: false });
        Ok((link as LinkId, LinkEnd { queue_pair: queue_pair.into(), first_packet: 0.into() }))
    }

    fn connect_link(&mut self, link: LinkId, route: Route, to: &LinkEnd) -> Result<(), Fault> {
        let other = (route.queue_pair as usize, to.queue_pair.get());
        assert_eq!(self.links[link.into()].joined.replace(other), None, "it connects once");
        Ok(())
    }

    fn close_link(&mut self, link: LinkId) -> Vec<Token> {
        self.links.remove(link.into());
        Vec::new()
    }

    fn is_copying(&self, _: LinkId) -> bool {
        false
    }

    fn obstacle(&mut self, _: Route) -> Option<Fault> {
        self.down.then_some(Fault::PortDown)
    }

    fn ends(&self, route: Route) -> (String, String) {
        (format!("port {}", self.place), format!("port {}", route.queue_pair))
    }
}
