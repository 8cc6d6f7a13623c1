//! Transfers that a peer began and that take more than one frame.
//!
//! We get what did not come unasked either by asking the peer to stream it, or by copying through
//! its window. A copy can always be refused, and then the stream takes over where it stopped.

use transport::{Access, Again, Copied, Notify, Path, Peer, Transport, Window};

use crate::arrival::Arriving;
use crate::context::{Core, Waiter};
use crate::link::{Answer, Stream};
use crate::memory::{Admitted, Pass};
use crate::outgoing::Step;
use crate::receives::Summary;
use crate::room::Container;
use crate::table::Id;
use crate::wire::{Frame, Offer};
use crate::{Context, Error, Receive};

pub(crate) struct Incoming {
    pub peer: Peer,
    offer: Offer,
    /// How many bytes have moved.
    pub cursor: usize,
    /// How many we want: all, unless the receive truncates.
    end: usize,
    /// The bytes that the transport is copying now.
    copying: Option<Pass>,
    /// The peer has been told to stream the rest, and so will not wait for our word.
    pulled: bool,
    /// `cursor` when we last wondered whether the sender had stopped polling.
    pub seen_at: usize,
    role: Role,
}

pub(crate) enum Role {
    Receive(Receive, Summary),
    /// With the data for our completion, if it has any.
    Write(Admitted, Option<u64>),
    Read(Admitted),
}

impl Incoming {
    fn run(&self, len: usize) -> Result<Pass, Error> {
        let len = len.min(self.end - self.cursor);
        match &self.role {
            Role::Receive(receive, _) => Ok(Pass::lent(receive.buffers.run(self.cursor, len))),
            Role::Write(memory, _) | Role::Read(memory) => memory.run(self.cursor, len),
        }
    }

    /// Whether `len` bytes may come now: at an offset that we asked for, or else unasked.
    #[inline(always)]
    fn expects(&self, from: Peer, offset: Option<usize>, len: usize) -> bool {
        self.peer == from
            && match offset {
                Some(offset) => self.pulled && offset == self.cursor,
                None => self.cursor + len <= self.offer.ahead,
            }
    }

    /// Whether all that we want has moved, and all that comes unasked has come.
    pub fn is_whole(&self) -> bool {
        self.cursor >= self.end.max(self.offer.ahead)
    }
}

impl Core {
    pub fn begin_receive(
        &mut self,
        from: Peer,
        receive: Receive,
        summary: Summary,
        offer: Offer,
        body: &[u8],
    ) {
        let end = offer.len.min(receive.buffers.len());
        self.begin_incoming(from, Role::Receive(receive, summary), offer, end, body);
    }

    pub fn begin_incoming(
        &mut self,
        peer: Peer,
        role: Role,
        offer: Offer,
        end: usize,
        body: &[u8],
    ) {
        let incoming = Incoming {
            peer,
            offer,
            cursor: 0,
            end,
            copying: None,
            pulled: false,
            seen_at: usize::MAX,
            role,
        };
        let id = self.incoming.insert(incoming);
        self.links[peer].passive += 1;
        if body.len() < offer.ahead {
            self.links[peer].arriving = Arriving::Into(id);
        }
        if end > offer.ahead {
            self.links.answer(peer, Answer::Fetch(id));
        }
        self.place(id, body);
    }

    /// Takes the next bytes of a transfer. It may be gone, if it was refused or copied meanwhile.
    pub fn on_data(
        &mut self,
        from: Peer,
        id: Id,
        offset: Option<usize>,
        bytes: &[u8],
    ) -> Option<()> {
        let Some(incoming) = self.incoming.get(id).filter(|incoming| !incoming.is_whole()) else {
            return Some(());
        };
        incoming.expects(from, offset, bytes.len()).then(|| self.place(id, bytes))
    }

    /// What [`on_frame`](Self::on_frame) does with the next bytes of a receive, in less time: the
    /// memory stands idle between two copies. Says whether they were the last. For any other frame
    /// nothing has changed.
    #[inline(always)]
    pub fn take_chunk(&mut self, from: Peer, frame: &[u8]) -> Option<bool> {
        let (offset, id, bytes) = Frame::decode_chunk(frame)?;
        let id = match (offset, &self.links[from].arriving) {
            (Some(_), _) => id,
            (None, &Arriving::Into(id)) => id,
            (None, _) => return None,
        };
        let incoming = self.incoming.get(id)?;
        let Role::Receive(receive, _) = &incoming.role else { return None };
        (!incoming.is_whole() && incoming.expects(from, offset, bytes.len())).then_some(())?;
        receive.buffers.place(incoming.cursor, bytes);
        incoming.cursor += bytes.len();
        let is_whole = incoming.is_whole();
        if is_whole {
            self.conclude(id, Ok(()));
        }
        Some(is_whole)
    }

    fn place(&mut self, id: Id, bytes: &[u8]) {
        let Some(incoming) = self.incoming.get(id) else { return };
        let placed = match &incoming.role {
            Role::Receive(receive, _) => {
                receive.buffers.place(incoming.cursor, bytes);
                Ok(())
            }
            Role::Write(memory, _) => memory.place(incoming.cursor, bytes),
            Role::Read(_) => Ok(()),
        };
        incoming.cursor += bytes.len();
        if placed.is_err() || incoming.is_whole() {
            self.conclude(id, placed);
        }
    }

    /// The data has stopped moving: tell whoever waits for that.
    fn conclude(&mut self, id: Id, result: Result<(), Error>) {
        let Some(incoming) = self.incoming.get(id) else { return };
        let (peer, Offer { id: theirs, len, ahead, confirm, .. }) = (incoming.peer, incoming.offer);
        match incoming.role {
            Role::Receive(..) if !confirm && (incoming.pulled || ahead == len) => {}
            Role::Receive(..) => return self.links.answer(peer, Answer::Release(id)),
            _ => {
                self.links.answer(peer, Answer::Done { id: theirs, status: Error::encode(result) })
            }
        }
        self.finish_incoming(id, result);
    }

    pub fn finish_incoming(&mut self, id: Id, result: Result<(), Error>) {
        let Some(incoming) = self.incoming.remove(id) else { return };
        self.links[incoming.peer].passive -= 1;
        match (incoming.role, result) {
            (Role::Receive(receive, summary), _) => self.finish_receive(receive, &summary, result),
            (Role::Write(memory, data), Ok(())) => self.report_write(incoming.peer, &memory, data),
            (Role::Read(_), Ok(())) => self.report_read(),
            (_, Err(_)) => {}
        }
    }

    /// The transport has finished a copy, or given it up.
    pub fn on_copied(&mut self, id: Id, done: bool) {
        let Some(incoming) = self.incoming.get(id) else { return };
        match incoming.copying.take() {
            Some(pass) if done => incoming.cursor += pass.buffer.len(),
            _ => incoming.offer.window = None,
        }
        let peer = incoming.peer;
        self.links.answer(peer, Answer::Fetch(id));
    }
}

impl<T: Transport> Context<T> {
    /// Gets the rest of a transfer moving.
    pub(crate) fn fetch(&mut self, id: Id) -> Result<(), Again> {
        let Some(incoming) = self.core.incoming.get(id) else { return Ok(()) };
        let peer = incoming.peer;
        // An RMA request comes with a window only if its initiator finds copying better.
        let copy = match incoming.role {
            Role::Receive(..) => self.transport.limits(peer).prefer_copy,
            _ => true,
        };
        if (incoming.is_whole() || copy && incoming.cursor >= incoming.offer.ahead)
            && self.copy_rest(id)
        {
            return Ok(());
        }
        let Some(incoming) = self.core.incoming.get(id) else { return Ok(()) };
        if matches!(incoming.role, Role::Read(_)) {
            self.core.links.stream(peer, Stream::Read(id));
            return Ok(());
        }
        let (offer, end) = (incoming.offer, incoming.end);
        let offset = incoming.cursor.max(offer.ahead);
        let sent = self.emit(
            peer,
            &Frame::Pull { id: offer.id, answer: id, offset, end },
            &[],
            Notify::No,
        )?;
        if let Some(incoming) = self.core.incoming.get(id) {
            incoming.pulled = true;
            // Only a copy that is over within one call can race with the stream and not suffer.
            if sent.path == Path::Shm
                && offer.window.is_some()
                && matches!(incoming.role, Role::Receive(..))
            {
                self.core.pulled.push(id);
                self.core.pulled.grow_early();
            }
        }
        Ok(())
    }

    /// Copies through the peer's window. False if frames have to do the rest.
    fn copy_rest(&mut self, id: Id) -> bool {
        while let Some(incoming) = self.core.incoming.get(id) {
            if incoming.cursor >= incoming.end {
                incoming.cursor = incoming.cursor.max(incoming.offer.ahead);
                incoming.pulled = false;
                self.core.conclude(id, Ok(()));
                break;
            }
            let Some(window) = incoming.offer.window else { return false };
            match incoming.run(usize::MAX) {
                Err(error) => self.core.conclude(id, Err(error)),
                Ok(pass) => match copy(&mut self.transport, id, incoming, &pass, window) {
                    Copied::Done => incoming.cursor += pass.buffer.len(),
                    Copied::Pending => {
                        incoming.copying = Some(pass);
                        break;
                    }
                    Copied::Refused => incoming.offer.window = None,
                },
            }
        }
        true
    }

    /// Takes the rest of a receive whose sender is not streaming it. All or nothing, since the
    /// stream cannot be told to skip.
    pub(crate) fn rescue(&mut self, id: Id) {
        let Some(cursor) = self.core.incoming.get(id).map(|incoming| incoming.cursor) else {
            return;
        };
        if !self.copy_rest(id)
            && let Some(incoming) = self.core.incoming.get(id)
        {
            incoming.cursor = cursor;
        }
    }

    pub(crate) fn release(&mut self, id: Id) -> Result<(), Again> {
        if let Some(&mut Incoming { peer, offer, .. }) = self.core.incoming.get(id) {
            self.emit(peer, &Frame::Done { id: offer.id, status: 0 }, &[], Notify::No)?;
            self.core.finish_incoming(id, Ok(()));
        }
        Ok(())
    }

    /// Sends the next frame of what a peer reads.
    pub(crate) fn step_read(&mut self, id: Id) -> Result<Step, Again> {
        let Some(incoming) = self.core.incoming.get(id) else { return Ok(Step::Leave) };
        let (peer, offset, end) = (incoming.peer, incoming.cursor, incoming.end);
        let frame = Frame::Reply { id: incoming.offer.id, offset };
        let pass = match incoming.run(self.transport.limits(peer).next_chunk(end - offset)) {
            Ok(pass) => pass,
            Err(error) => {
                self.core.conclude(id, Err(error));
                return Ok(Step::Leave);
            }
        };
        self.emit(peer, &frame, pass.buffer.bytes(), Notify::No)?;
        let cursor = offset + pass.buffer.len();
        match self.core.incoming.get(id) {
            Some(incoming) if cursor < end => incoming.cursor = cursor,
            _ => self.core.finish_incoming(id, Ok(())),
        }
        Ok(if cursor < end { Step::Continue } else { Step::Leave })
    }
}

fn copy(
    transport: &mut impl Transport,
    id: Id,
    incoming: &Incoming,
    pass: &Pass,
    window: Window,
) -> Copied {
    let access = if matches!(incoming.role, Role::Read(_)) { Access::Write } else { Access::Read };
    let (offset, token) = (incoming.cursor as u64, Waiter::Incoming(id).into());
    transport.copy(incoming.peer, access, pass.buffer, window, offset, token)
}
