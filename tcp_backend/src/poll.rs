//! One poll: which sockets it looks at, and how much work it does at most.

use arrayvec::ArrayVec;
use rustix::event::epoll::EventFlags;

use crate::connection::State;
use crate::epoll::{Epoll, Token};
use crate::receive::{Found, Inbox, Unread};
use crate::{Event, Tcp};

/// Room for notices beyond one for each connection and reader, for when no more can be allocated.
pub const SPARE_NOTICES: usize = 16;
/// A connection that brings input so many times in a row is read without asking epoll.
const HOT_STREAK: u32 = 4;
/// With a hot connection, or none at all, one poll in so many asks epoll.
const EPOLL_INTERVAL: u32 = 16;
/// How many notices a poll gives, and how often it reads a socket again that filled the buffer.
const NOTICES_PER_POLL: u32 = 64;
const REREADS_PER_POLL: u32 = 8;

#[derive(Default)]
pub struct Poll {
    has_begun: bool,
    /// The last one is served first. It may be stale, which costs a system call.
    ready: ArrayVec<(Token, EventFlags), { Epoll::BATCH }>,
    pub unread: Option<Unread>,
    /// The connection that brought input last, and how many times in a row it has.
    latest: Option<(usize, u32)>,
    since_epoll: u32,
    notices: u32,
    rereads: u32,
}

impl Poll {
    #[inline]
    pub fn end(&mut self) {
        self.has_begun = false;
    }

    #[inline]
    pub fn received(&mut self, id: usize, may_have_more: bool) {
        let streak = self.latest.filter(|&(latest, _)| latest == id).map_or(0, |(_, count)| count);
        self.latest = Some((id, streak.saturating_add(1)));
        if may_have_more && self.rereads < REREADS_PER_POLL {
            self.rereads += 1;
            self.ready.push((Token::Connection(id), EventFlags::IN));
        }
    }

    pub fn forget(&mut self, id: usize) {
        self.unread.take_if(|unread| unread.connection == id);
        self.latest.take_if(|(latest, _)| *latest == id);
    }
}

impl Tcp {
    /// A poll calls this until it gives nothing, always with the same inbox, and then
    /// [`flush`](Self::flush). Any other method may be called in between. Unless it is `thorough`,
    /// a poll may look only at the connection that has been busy.
    #[inline]
    pub fn next<'a>(&mut self, inbox: &'a mut Inbox, thorough: bool) -> Option<Event<'a>> {
        if !self.poll.has_begun {
            self.begin_poll(thorough);
        }
        loop {
            if !self.notices.is_empty() && self.poll.notices < NOTICES_PER_POLL {
                return self.take_notice();
            } else if self.poll.unread.is_some() {
                match self.decode(inbox) {
                    Some(Found::Packet(from, at)) => {
                        return Some(Event::Packet(from, inbox.get(at)));
                    }
                    Some(Found::Read(reader)) => return Some(Event::Read(reader)),
                    None => {}
                }
            } else if let Some((token, flags)) = self.poll.ready.pop() {
                self.serve(token, flags, inbox);
            } else {
                self.poll.end();
                return None;
            }
        }
    }

    /// Whether a poll has work that no descriptor will announce.
    pub fn has_work(&self) -> bool {
        !self.notices.is_empty() || self.poll.unread.is_some() || self.slots.is_retry_due
    }

    fn begin_poll(&mut self, thorough: bool) {
        self.sender.expects_flush = true;
        if self.slots.is_retry_due {
            self.retry();
        }
        let poll = &mut self.poll;
        (poll.has_begun, poll.notices, poll.rereads) = (true, 0, 0);
        // A poll that was cut short is finished first, so that no socket is always last.
        if !poll.ready.is_empty() {
            return;
        }
        poll.since_epoll += 1;
        let hot = poll.latest.filter(|&(_, streak)| streak >= HOT_STREAK);
        if thorough
            || poll.since_epoll == EPOLL_INTERVAL
            || hot.is_none() && !self.connections.is_empty()
            || !self.unsettled.is_empty()
            || self.sender.listed.iter().any(|&id| self.connections[id].is_blocked)
        {
            poll.since_epoll = 0;
            self.epoll.for_each_ready(|token, flags| poll.ready.push((token, flags)));
        } else if let Some((id, _)) = hot {
            poll.ready.push((Token::Connection(id), EventFlags::IN));
        }
    }

    fn serve(&mut self, token: Token, flags: EventFlags, inbox: &mut Inbox) {
        let id = match token {
            Token::Listener => return self.accept(),
            Token::Arrival => return self.take_hellos(),
            Token::Connection(id) => id,
        };
        match self.connections.get(id).map(|connection| &connection.state) {
            Some(State::Open | State::Closing) => {
                if flags.contains(EventFlags::OUT) {
                    self.write(id);
                }
                if flags != EventFlags::OUT {
                    self.receive(id, inbox);
                }
            }
            Some(State::Connecting) => self.greet(id),
            Some(State::Greeting(_)) => self.take_answer(id),
            Some(State::Crossed) | None => {}
        }
    }

    /// Makes room for the notices that one more connection or reader may cause.
    pub(crate) fn reserve_notices(&mut self) -> Option<()> {
        let count = self.connections.len() + self.reads.readers() + SPARE_NOTICES;
        self.notices.try_reserve(count).ok()
    }

    pub(crate) fn notify(&mut self, notice: Event<'static>) {
        if self.notices.try_reserve(1).is_ok() {
            self.notices.push_back(notice);
        }
    }

    #[cold]
    fn take_notice(&mut self) -> Option<Event<'static>> {
        self.poll.notices += 1;
        let notice = self.notices.pop_front()?;
        if let Event::ReadFailed(reader) = notice {
            self.cancel(reader);
        }
        Some(notice)
    }
}
