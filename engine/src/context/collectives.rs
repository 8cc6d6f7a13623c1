//! Starting collectives, and carrying their messages as ordinary sends and receives.

use transport::Transport;

use super::Context;
use crate::collective::{Begin, Collectives, Group, Messenger};
use crate::error::Error;
use crate::matching::Receive;
use crate::request::Request;
use crate::state::State;

impl<T: Transport> Context<T> {
    /// The group that these endpoints form without joining. It contacts nobody, but socket names
    /// among the members must have been looked up.
    pub fn group(&self, members: &[u64]) -> Result<Group, Error> {
        Group::new(&self.state, members)
    }

    /// Starts a collective or a join, and returns the group that a join makes.
    pub fn collective(&mut self, group: &Group, begin: Begin) -> Result<Group, Error> {
        self.with_collectives(|collectives, this| collectives.begin(this, group, begin))
    }

    /// Forgets a group that a join made. Its operations run on to their ends.
    pub fn leave(&mut self, group: &Group) {
        self.collectives.leave(group);
    }

    #[cold]
    pub(super) fn advance_collectives(&mut self) -> bool {
        self.with_collectives(|collectives, this| collectives.advance(this))
    }

    fn with_collectives<R>(&mut self, then: impl FnOnce(&mut Collectives, &mut Self) -> R) -> R {
        let mut collectives = std::mem::take(&mut self.collectives);
        let result = then(&mut collectives, self);
        self.collectives = collectives;
        self.note_work();
        result
    }
}

impl<T: Transport> Messenger for Context<T> {
    fn state(&mut self) -> &mut State {
        &mut self.state
    }

    fn send(&mut self, request: &mut Request) -> Result<(), Error> {
        self.submit(request)
    }

    fn post(&mut self, tag: u64, ignore: u64, receive: &mut Receive) -> Result<(), Error> {
        self.receive(tag, ignore, receive)
    }
}
