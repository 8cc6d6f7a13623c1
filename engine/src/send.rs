//! Messages that fit one frame and find the way clear: no state, unless a completion has to wait.

use transport::{Again, Buffer, MAX_FRAME, Notify, Peer, Sent, Token, Transport};
use zerocopy::transmute;

use crate::completion::wake;
use crate::context::Waiter;
use crate::flags::Space;
use crate::room::Container;
use crate::wire::{Envelope, Frame, Head};
use crate::{Action, Context, Error, Flags, MAX_INJECT, Request, total_len};

/// So short that it goes whole on every path and to a throttling peer, without asking.
pub(crate) const SHORT: usize = 256;

/// A sender that never polls has the transport polled for it after this many more receipts.
pub(crate) const RECEIPTS_PER_POLL: usize = 1024;

const _: () = assert!(MAX_INJECT + transport::MAX_HEAD <= MAX_FRAME);

/// A whole message whose completion waits for the transport.
pub(crate) struct Receipt {
    pub peer: Peer,
    pub context: usize,
    pub flags: Flags,
}

impl From<Again> for Error {
    fn from(_: Again) -> Self {
        Self::Again
    }
}

impl<T: Transport> Context<T> {
    /// Injects a tagged message, if nothing counts it and the transport takes it at once.
    #[inline(always)]
    pub fn try_inject(&mut self, to: u64, body: Buffer, tag: u64, data: Option<u64>) -> bool {
        let Some(peer) = self.core.known_peer(to) else { return false };
        if !self.core.links.get(peer).is_some_and(|link| link.is_clear(Flags::INJECT))
            || self.core.reporter.counter(Flags::SEND).is_some()
        {
            return false;
        }
        let [first, tag] = Envelope { space: Space::Tagged, tag, data }.whole();
        let (transport, body) = (&mut self.transport, body.bytes());
        let path = match data {
            None => transport.send_at_once::<16>(peer, &transmute!([first, tag]), body),
            Some(data) => {
                transport.send_at_once::<24>(peer, &transmute!([first, tag, data.into()]), body)
            }
        };
        path.map(|path| self.core.stats.sent[path as usize] += 1).is_some()
    }

    /// [`send`](Self::send), if the message can start at once, to a peer already in use.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        to: u64,
        body: Buffer,
        tag: u64,
        data: u64,
        flags: Flags,
        context: usize,
    ) -> bool {
        let Some(peer) = self.core.known_peer(to) else { return false };
        let envelope = Envelope::new(flags, tag, data);
        !self.core.is_short()
            && self.core.receipts.used() < self.core.receipt_mark
            && self.core.links[peer].is_clear(flags)
            && match self.goes_whole(peer, body.len(), flags) {
                true => self.send_whole(peer, envelope, body.bytes(), flags, context).is_ok(),
                false => self.try_start(peer, envelope, body, flags, context),
            }
    }

    /// Sends a message. `flags` holds [`Flags::SEND`] and the message's space.
    pub fn send(
        &mut self,
        to: u64,
        buffers: &[Buffer],
        tag: u64,
        data: u64,
        flags: Flags,
        context: usize,
    ) -> Result<(), Error> {
        self.require_room()?;
        self.collect_receipts();
        let peer = self.route(to)?;
        if self.core.links[peer].is_clear(flags) && self.goes_whole(peer, total_len(buffers), flags)
        {
            let envelope = Envelope::new(flags, tag, data);
            let send = |this: &mut Self, body: &[u8]| {
                this.send_whole(peer, envelope, body, flags, context)
            };
            if self.gathered([buffers, &[]], send).is_ok() {
                return Ok(());
            }
        }
        self.submit(&Request {
            to,
            local: buffers.into(),
            action: Action::Send { tag },
            data,
            flags,
            context,
        })
    }

    /// Keeps the receipts down to those whose frames the transport still holds.
    #[inline(always)]
    pub(crate) fn collect_receipts(&mut self) {
        if self.core.receipts.used() >= self.core.receipt_mark {
            self.poll_transport();
            self.core.receipt_mark = self.core.receipts.used() + RECEIPTS_PER_POLL;
        }
    }

    /// Counts an inject to a peer that has closed. Nobody could receive it, and nothing waits for it.
    pub fn drop_inject(&mut self, flags: Flags) {
        self.core.stats.injects_dropped += 1;
        self.core.reporter.transmitted(0, flags);
    }

    #[inline(always)]
    pub(crate) fn goes_whole(&self, peer: Peer, len: usize, flags: Flags) -> bool {
        if flags.contains(Flags::MATCH_COMPLETE) {
            return false;
        }
        len <= SHORT
            || match flags.contains(Flags::INJECT) {
                true => len <= MAX_INJECT,
                false => {
                    len <= self.transport.limits(peer).chunk && !self.core.links[peer].throttled
                }
            }
    }

    #[inline(always)]
    pub(crate) fn send_whole(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        body: &[u8],
        flags: Flags,
        context: usize,
    ) -> Result<(), Again> {
        let heard = self.core.reporter.hears_of_send(flags);
        let notify = match heard {
            true => level(flags, Waiter::Receipt(self.core.receipts.next_id()).into()),
            false => Notify::No,
        };
        let [first, tag] = envelope.whole();
        let sent = match envelope.data {
            None => self.transport.send(peer, &[first, tag], body, notify),
            Some(data) => self.transport.send(peer, &[first, tag, data.into()], body, notify),
        }?;
        self.core.stats.sent[sent.path as usize] += 1;
        if sent.pending {
            self.core.receipts.insert(Receipt { peer, context, flags });
            self.core.links[peer].passive += 1;
            wake(&mut self.core.sleeper);
        } else if heard {
            self.core.reporter.transmitted(context, flags);
        }
        Ok(())
    }

    /// Sends any frame but the most common.
    #[inline(always)]
    pub(crate) fn emit(
        &mut self,
        peer: Peer,
        frame: &Frame,
        body: &[u8],
        notify: Notify,
    ) -> Result<Sent, Again> {
        self.emit_encoded(peer, frame.encode(&mut Head::default()), body, notify)
    }

    #[inline(never)]
    fn emit_encoded(
        &mut self,
        peer: Peer,
        head: &[u8],
        body: &[u8],
        notify: Notify,
    ) -> Result<Sent, Again> {
        self.transport.send(peer, head, body, notify)
    }

    /// Calls `then` with the buffers' bytes in one piece.
    #[inline(always)]
    pub(crate) fn gathered<R>(
        &mut self,
        buffers: [&[Buffer]; 2],
        then: impl FnOnce(&mut Self, &[u8]) -> R,
    ) -> R {
        let mut scratch = std::mem::take(&mut self.core.scratch);
        let bytes = if let [[only], []] = buffers {
            only.bytes()
        } else {
            scratch.clear();
            buffers.into_iter().flatten().for_each(|buffer| scratch.extend(buffer.bytes()));
            &scratch
        };
        let result = then(self, bytes);
        self.core.scratch = scratch;
        result
    }
}

/// What the last frame of a message must ask for, to meet its completion level.
#[inline(always)]
pub(crate) fn level(flags: Flags, token: Token) -> Notify {
    if flags.contains(Flags::DELIVERY_COMPLETE) {
        Notify::Processed(token)
    } else if flags & (Flags::INJECT_COMPLETE | Flags::TRANSMIT_COMPLETE) == Flags::INJECT_COMPLETE
    {
        Notify::No
    } else {
        Notify::Arrived(token)
    }
}
