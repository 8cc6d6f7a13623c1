//! Messages that go whole in one frame, without waiting for their receive.
//!
//! A send keeps no state unless its completion has to wait for the transport. An unexpected
//! message always moves to the heap, so that the transport can go on delivering.

use transport::{Again, Flow, Frames, Notify, Peer, Sent, Transport};

use crate::completion::{CqRead, Entry, wake};
use crate::error::Error;
use crate::flags::{Flags, Space};
use crate::matching::{Payload, Receives, Summary};
use crate::request::MAX_INJECT;
use crate::state::{Operation, State};
use crate::table::{Id, Owner, Table};
use crate::wire::{Envelope, Frame, HAS_DATA, first_word, kind};

/// So short that it goes whole on every path, and to a throttling peer.
const SHORT: usize = 256;

#[derive(Default)]
pub struct Eager {
    /// The sends whose completions wait for the transport.
    pub pending: Table<Operation>,
}

/// Whether `len` bytes go to `peer` in one frame.
#[inline(always)]
pub fn fits_a_frame(
    state: &State,
    transport: &impl Transport,
    peer: Peer,
    len: usize,
    flags: Flags,
) -> bool {
    len <= SHORT
        || match flags.contains(Flags::INJECT) {
            true => len <= MAX_INJECT,
            false => len <= transport.limits(peer).chunk && !state.peers[peer].throttled,
        }
}

#[inline(always)]
fn transmit(
    state: &mut State,
    transport: &mut impl Transport,
    (peer, notify): (Peer, Notify),
    Envelope { space, tag, data }: Envelope,
    body: &[u8],
) -> Result<Sent, Again> {
    let first = |flags| first_word(kind::EAGER, space as u8 | flags, 0);
    // Heads of fixed length are written without a loop or a call.
    let sent = match data {
        None => transport.send(peer, &[first(0), tag.into()], body, notify),
        Some(data) => {
            transport.send(peer, &[first(HAS_DATA), tag.into(), data.into()], body, notify)
        }
    }?;
    state.stats.sent[sent.path as usize] += 1;
    state.stats.count_bytes(sent.path, body.len());
    Ok(sent)
}

impl Eager {
    #[inline(always)]
    pub fn send(
        &mut self,
        state: &mut State,
        transport: &mut impl Transport,
        op: Operation,
        envelope: Envelope,
        body: &[u8],
    ) -> Result<(), Error> {
        if state.reporter.hears_of_send(op.flags) {
            // In parts, which the path below then need not put in memory.
            let (Operation { peer, context, flags }, Envelope { tag, data, .. }) = (op, envelope);
            return self.send_and_report(
                state,
                transport,
                (peer, context),
                flags,
                (tag, data.unwrap_or(0)),
                body,
            );
        }
        transmit(state, transport, (op.peer, Notify::No), envelope, body)?;
        Ok(())
    }

    #[inline(never)]
    fn send_and_report(
        &mut self,
        state: &mut State,
        transport: &mut impl Transport,
        (peer, context): (Peer, usize),
        flags: Flags,
        (tag, data): (u64, u64),
        body: &[u8],
    ) -> Result<(), Error> {
        let (op, envelope) = (Operation { peer, context, flags }, Envelope::new(flags, tag, data));
        state.reserve_transmit()?;
        let notify = op.notify(Owner::Eager.token(self.pending.reserve()?));
        if transmit(state, transport, (op.peer, notify), envelope, body)?.pending {
            self.pending.insert(op);
            state.open(op.peer);
            wake(&mut state.sleeper);
        } else {
            state.reporter.finished(op.context, op.flags, Ok(()));
        }
        Ok(())
    }

    #[inline]
    pub fn on_done(&mut self, state: &mut State, id: Id) {
        if let Some(op) = self.pending.remove(id) {
            state.close(op.peer);
            state.reporter.finished(op.context, op.flags, Ok(()));
        }
    }

    pub fn on_lost(&mut self, state: &mut State, peer: Peer, error: Error) {
        for op in self.pending.extract(|op| op.peer == peer) {
            state.close(peer);
            state.reporter.finished(op.context, op.flags, Err(error));
        }
    }
}

/// The fast path of receiving: tagged messages whose receives have no options and one buffer that
/// is long enough, and whose entries go straight into the array of `read`. It declines the first
/// frame that is anything else.
#[inline(always)]
pub fn try_deliver(
    state: &mut State,
    read: &mut CqRead,
    from: Peer,
    frames: &mut impl Frames,
) -> Flow {
    let Some(needed) = state.reporter.direct(read) else { return Flow::Decline };
    let (source, mut receives) = (state.peers[from].who.endpoint, state.receives.lock());
    frames.lend(
        #[inline(always)]
        |bytes| {
            let entry = deliver(&mut receives, Flags::TAGGED, source, bytes, needed);
            match entry.map(|entry| read.push(entry)) {
                Some(false) if receives.has_posted(Space::Tagged) => Flow::Continue,
                Some(_) => Flow::Stop,
                None => Flow::Decline,
            }
        },
    )
}

/// `class` is [`Flags::TAGGED`] or [`Flags::MESSAGE`], and a frame of any other is declined.
#[inline(always)]
pub fn deliver(
    receives: &mut Receives,
    class: Flags,
    source: u64,
    bytes: &[u8],
    needed: Flags,
) -> Option<Entry> {
    let (mut frame, space) = (Frame::new(bytes).ok()?, Space::of(class));
    if (frame.kind, frame.flags & !HAS_DATA) != (kind::EAGER, space as u8) {
        return None;
    }
    let summary = Summary::new(source, frame.envelope().ok()?, frame.body.len());
    let (buffer, context) = receives.take_plain(space, summary.label, summary.len, needed)?;
    buffer.fill_from_frame(frame.body);
    Some(summary.entry(context, class | Flags::RECEIVE))
}

/// The general path.
pub fn on_message(state: &mut State, from: Peer, mut frame: Frame) -> Result<(), Error> {
    let envelope = frame.envelope()?;
    let summary = Summary::new(state.peers[from].source, envelope, frame.body.len());
    let payload = || Payload::copy(frame.body).map(Some);
    if let Some(mut receive) = state.match_or_keep(from, envelope.space, &summary, payload)? {
        receive.buffers.place(0, frame.body);
        state.finish_receive(receive, &summary, Ok(()));
    }
    Ok(())
}
