//! The epoll set that holds the listener, the arrivals and the connections.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Result;

/// What a descriptor in epoll belongs to.
#[derive(Clone, Copy)]
pub enum Token {
    Listener,
    /// Any arrival: they are few.
    Arrival,
    Connection(usize),
}

impl From<Token> for EventData {
    fn from(token: Token) -> Self {
        Self::new_u64(match token {
            Token::Listener => 0,
            Token::Arrival => 1,
            Token::Connection(id) => id as u64 + 2,
        })
    }
}

impl From<EventData> for Token {
    fn from(data: EventData) -> Self {
        match data.u64() {
            0 => Self::Listener,
            1 => Self::Arrival,
            id => Self::Connection(id as usize - 2),
        }
    }
}

/// It is level-triggered, so what one poll leaves is announced again.
pub struct Epoll(Arc<OwnedFd>);

impl Epoll {
    pub const BATCH: usize = 32;

    pub fn new() -> Result<Self> {
        Ok(Self(Arc::new(epoll::create(CreateFlags::CLOEXEC)?)))
    }

    pub fn descriptor(&self) -> Arc<OwnedFd> {
        self.0.clone()
    }

    pub fn add(&self, socket: &OwnedFd, token: Token, flags: EventFlags) -> Result<()> {
        epoll::add(&self.0, socket, token.into(), flags)
    }

    /// It cannot fail for a socket that has been added.
    pub fn modify(&self, socket: &OwnedFd, token: Token, flags: EventFlags) {
        let _ = epoll::modify(&self.0, socket, token.into(), flags);
    }

    /// Closing is not enough, since a forked child may hold a copy of the socket.
    pub fn remove(&self, socket: &OwnedFd) {
        let _ = epoll::delete(&self.0, socket);
    }

    pub fn for_each_ready(&self, mut take: impl FnMut(Token, EventFlags)) {
        let mut events = [std::mem::MaybeUninit::<Event>::uninit(); Self::BATCH];
        if let Ok((ready, _)) = epoll::wait(&self.0, &mut events, Some(&Timespec::default())) {
            ready.iter().rev().for_each(|event| take(event.data.into(), event.flags));
        }
    }
}
