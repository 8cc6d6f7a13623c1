//! Sending what waits in the peers' queues.

use transport::{Again, Notify, Peer, Transport};
use zerocopy::IntoBytes;

use crate::Context;
use crate::link::{Answer, Queues, Stream};
use crate::outgoing::Step;
use crate::wire::Frame;

/// Frames of bulk data for one peer in one pump, after which we look at what has come in.
pub(crate) const BURST: usize = 16;

impl<T: Transport> Context<T> {
    /// True if anything went.
    #[inline(never)]
    pub(crate) fn pump(&mut self) -> bool {
        let (mut moved, mut position) = (false, 0);
        while let Some(peer) = self.core.links.ready(position) {
            if self.pump_answers(peer, &mut moved).is_ok() {
                self.pump_requests(peer, &mut moved);
                self.pump_streams(peer, &mut moved);
            }
            position += 1;
        }
        self.core.links.retain_ready();
        self.conceal_spent_windows();
        moved
    }

    pub(crate) fn conceal_spent_windows(&mut self) {
        while let Some((peer, window)) = self.core.spent_windows.pop() {
            self.transport.conceal(peer, window);
        }
    }

    fn queues(&mut self, peer: Peer) -> &mut Queues {
        self.core.links.queues(peer)
    }

    fn pump_answers(&mut self, peer: Peer, moved: &mut bool) -> Result<(), Again> {
        while let Some(answer) = self.queues(peer).answers.pop_front() {
            if self.send_answer(peer, &answer).is_err() {
                self.queues(peer).answers.push_front(answer);
                return Err(Again);
            }
            *moved = true;
        }
        Ok(())
    }

    fn send_answer(&mut self, peer: Peer, answer: &Answer) -> Result<(), Again> {
        match *answer {
            Answer::Fetch(id) => return self.fetch(id),
            Answer::Release(id) => return self.release(id),
            Answer::Done { id, status } => {
                match self.transport.send_at_once(peer, &Frame::done(id, status), &[]) {
                    Some(_) => return Ok(()),
                    None => self.emit(peer, &Frame::Done { id, status }, &[], Notify::No),
                }
            }
            Answer::Reply { id, ref bytes } => {
                self.emit(peer, &Frame::Reply { id, offset: 0 }, bytes, Notify::No)
            }
            Answer::Throttle(on) => self.emit(peer, &Frame::Throttle(on), &[], Notify::No),
            Answer::Located(context) => {
                let address = self.core.routes.directory.get(usize::from(context)).copied();
                self.emit(peer, &Frame::Located(context), address.as_slice().as_bytes(), Notify::No)
            }
        }
        .map(drop)
    }

    fn pump_requests(&mut self, peer: Peer, moved: &mut bool) {
        let mut burst = BURST;
        while burst > 0
            && let Some(&id) = self.queues(peer).requests.front()
            && let Ok(step) = self.step_request(id)
        {
            *moved = true;
            if step == Step::Continue {
                burst -= 1;
            } else {
                self.queues(peer).requests.pop_front();
                self.core.links[peer].held -= 1;
            }
        }
    }

    fn pump_streams(&mut self, peer: Peer, moved: &mut bool) {
        let rushed = match self.queues(peer).streams.front() {
            Some(&Stream::Outgoing(id)) => self.rush_pulled(id),
            _ => 0,
        };
        *moved |= rushed != 0;
        for _ in rushed..BURST {
            let step = match self.queues(peer).streams.front() {
                Some(&Stream::Outgoing(id)) => self.step_pulled(id),
                Some(&Stream::Read(id)) => self.step_read(id),
                None => return,
            };
            match step {
                Ok(Step::Continue) => {}
                Ok(Step::Leave) => _ = self.queues(peer).streams.pop_front(),
                Err(Again) => return,
            }
            *moved = true;
        }
    }
}
