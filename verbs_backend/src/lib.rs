//! Reliable frames between hosts. This build drives no adapter, so no `Verbs` can exist.

use std::task::Waker;
use std::time::{Duration, Instant};

use transport::{
    Access, Address, Again, Buffer, Copied, Fault, Identity, Limits, Notify, Peer, Sent, Sink,
    Token, Transport, Window,
};
use zerocopy::{Immutable, IntoBytes};

pub enum Verbs {}

impl Verbs {
    pub fn open<Settings>(who: Identity, _settings: &Settings) -> Result<Self, Fault> {
        log::info!("{who} has no usable RDMA port");
        Err(Fault::Unreachable)
    }
}

impl Transport for Verbs {
    fn describe(&self, _: &mut Address) {
        match *self {}
    }
    fn connect(&mut self, _: &Address) -> Result<Peer, Fault> {
        match *self {}
    }
    fn limits(&self, _: Peer) -> Limits {
        match *self {}
    }
    fn send<H: IntoBytes + Immutable + ?Sized>(
        &mut self,
        _: Peer,
        _: &H,
        _: &[u8],
        _: Notify,
    ) -> Result<Sent, Again> {
        match *self {}
    }
    fn poll(&mut self, _: &mut impl Sink) -> bool {
        match *self {}
    }
    fn tick(&mut self, _: Instant) {
        match *self {}
    }
    fn watch(&mut self, _: Peer) {
        match *self {}
    }
    fn expose(&mut self, _: Peer, _: Buffer, _: Access) -> Option<Window> {
        match *self {}
    }
    fn conceal(&mut self, _: Peer, _: Window) {
        match *self {}
    }
    fn copy(&mut self, _: Peer, _: Access, _: Buffer, _: Window, _: u64, _: Token) -> Copied {
        match *self {}
    }
    fn arm(&mut self, _: &Waker) -> Duration {
        match *self {}
    }
    fn close(&mut self, _: Instant) {
        match *self {}
    }
    fn counters(&self, _: &mut dyn FnMut(&'static str, u64)) {
        match *self {}
    }
}
