//! Serving peers' RMA and atomic requests.
//!
//! Every span is checked before any byte moves, so a refused request changes nothing. Atomics run
//! here in software, which makes origins on shared memory and on the network agree.

use atomics::{Datatype, Form, Op};
use transport::Peer;

use crate::arrival::Arriving;
use crate::context::Core;
use crate::incoming::Role;
use crate::link::{Answer, Captured};
use crate::memory::Admitted;
use crate::table::Id;
use crate::wire::{Access, Frame, Offer};
use crate::{Completion, Error, Flags, MAX_ATOMIC};

impl Core {
    fn admit(&mut self, access: &Access, rights: Flags) -> Result<Admitted, Error> {
        self.admit_spans(access, rights).inspect_err(|error| {
            log::warn!("{} refuses {rights:?} of {:x?}: {error}", self.address, access.spans);
        })
    }

    #[inline(always)]
    fn admit_spans(&mut self, access: &Access, rights: Flags) -> Result<Admitted, Error> {
        let mut admitted = Admitted::default();
        // An empty span touches nothing, and MPIs send them with no key.
        for span in access.spans.iter().filter(|span| span.len != 0 || span.key != 0) {
            let region = match &self.recent_region {
                Some(recent) if recent.key == span.key && recent.is_open() => recent,
                _ => self.recent_region.insert(self.regions.find(span.key).ok_or(Error::BadKey)?),
            };
            admitted.0.push((region.clone(), region.admit(span, rights)?));
        }
        Ok(admitted)
    }

    fn acknowledge(&mut self, to: Peer, id: Id, result: Result<(), Error>) {
        self.links.answer(to, Answer::Done { id, status: Error::encode(result) });
    }

    /// [`on_write`](Self::on_write), if `frame` is all of a plain write that the region used last
    /// admits. Otherwise nothing has changed.
    #[inline(always)]
    pub fn take_plain_write(&mut self, from: Peer, frame: &[u8]) -> Option<()> {
        let (id, span, body) = Frame::decode_plain_write(frame)?;
        let region = self.recent_region.as_ref().filter(|recent| recent.key == span.key)?;
        let place = region.admit(&span, Flags::REMOTE_WRITE).ok()?;
        region.enter().ok()?;
        place.fill(body);
        region.leave();
        region.count_write();
        self.links[from].arriving = Arriving::Nowhere;
        self.acknowledge(from, id, Ok(()));
        self.report_access(from, Flags::RMA | Flags::REMOTE_WRITE, body.len(), None);
        Some(())
    }

    pub fn on_write(&mut self, from: Peer, access: &Access, body: &[u8]) {
        self.links[from].arriving = Arriving::Nowhere;
        let memory = match self.admit(access, Flags::REMOTE_WRITE) {
            Ok(memory) => memory,
            Err(error) => return self.acknowledge(from, access.id, Err(error)),
        };
        let len = memory.len();
        if body.len() < len {
            let ahead = if access.window.is_some() { body.len() } else { len };
            let offer = Offer { id: access.id, len, ahead, window: access.window, confirm: true };
            return self.begin_incoming(from, Role::Write(memory, access.data), offer, len, body);
        }
        let placed = memory.place(0, body);
        self.acknowledge(from, access.id, placed);
        if placed.is_ok() {
            self.report_write(from, &memory, access.data);
        }
    }

    pub fn on_read(&mut self, from: Peer, access: &Access) {
        let (id, mut bytes) = (access.id, Captured::new());
        let captured = match self.admit(access, Flags::REMOTE_READ) {
            Ok(memory) if memory.len() > bytes.inline_size() => {
                let offer =
                    Offer { id, len: memory.len(), ahead: 0, window: access.window, confirm: true };
                return self.begin_incoming(from, Role::Read(memory), offer, offer.len, &[]);
            }
            // Taken now, so that a write behind this read cannot change it.
            Ok(memory) => memory.visit(|_, part| bytes.extend_from_slice(part.bytes())),
            Err(error) => Err(error),
        };
        if captured.is_err() {
            return self.acknowledge(from, id, captured);
        }
        self.links.answer(from, Answer::Reply { id, bytes });
        self.report_read();
    }

    pub fn on_atomic(
        &mut self,
        from: Peer,
        access: &Access,
        op: u8,
        datatype: u8,
        fetches: bool,
        body: &[u8],
    ) {
        let mut old = Captured::new();
        let how = Op::from_raw(op.into()).zip(Datatype::from_raw(datatype.into()));
        let applied = how.ok_or(Error::Invalid).and_then(|(op, datatype)| {
            self.apply(access, op, datatype, fetches.then_some(&mut old), body)
        });
        let memory = match applied {
            Ok(memory) => memory,
            Err(error) => return self.acknowledge(from, access.id, Err(error)),
        };
        if fetches {
            self.links.answer(from, Answer::Reply { id: access.id, bytes: old });
        } else {
            self.acknowledge(from, access.id, Ok(()));
        }
        if op != Op::Read as u8 {
            memory.count_write();
        }
        let direction = if fetches { Flags::REMOTE_READ } else { Flags::REMOTE_WRITE };
        self.report_access(from, Flags::ATOMIC | direction, memory.len(), access.data);
    }

    fn apply(
        &mut self,
        access: &Access,
        op: Op,
        datatype: Datatype,
        mut old: Option<&mut Captured>,
        body: &[u8],
    ) -> Result<Admitted, Error> {
        let mut rights = Flags::empty();
        rights.set(Flags::REMOTE_READ, old.is_some());
        rights.set(Flags::REMOTE_WRITE, op != Op::Read);
        let memory = self.admit(access, rights)?;
        let len = memory.len();
        let compares = atomics::is_valid(Form::Compare, op, datatype);
        let form = if old.is_some() { Form::Fetch } else { Form::Base };
        let operands = if op == Op::Read { 0 } else { 1 + usize::from(compares) };
        if !(compares || atomics::is_valid(form, op, datatype))
            || len > MAX_ATOMIC
            || body.len() != operands * len
            || memory.0.iter().any(|(_, part)| part.len() % datatype.size() != 0)
        {
            return Err(Error::Invalid);
        }
        let _alone = self.regions.exclude_atomics();
        memory.visit(|offset, part| {
            if let Some(old) = &mut old {
                old.extend_from_slice(part.bytes());
            }
            let operand =
                |n: usize| body.get(n * len + offset..).and_then(|rest| rest.get(..part.len()));
            atomics::apply(
                op,
                datatype,
                part,
                operand(0).unwrap_or_default(),
                operand(1).unwrap_or_default(),
            );
        })?;
        Ok(memory)
    }

    pub fn report_write(&mut self, from: Peer, memory: &Admitted, data: Option<u64>) {
        memory.count_write();
        self.report_access(from, Flags::RMA | Flags::REMOTE_WRITE, memory.len(), data);
    }

    pub fn report_read(&mut self) {
        if let Some(counter) = self.reporter.counter(Flags::REMOTE_READ) {
            counter.count(true);
        }
    }

    /// Counts an access, and gives it a completion if it carries data.
    fn report_access(&mut self, from: Peer, flags: Flags, len: usize, data: Option<u64>) {
        let completion = Completion::new(0, flags);
        match data {
            None => self.reporter.received(completion, Flags::SILENT),
            Some(data) => {
                let (flags, source) =
                    (flags | Flags::DATA, self.source_of(self.links[from].who.endpoint));
                self.reporter.received(
                    Completion { flags, len, data, source, ..completion },
                    Flags::COMPLETION,
                );
            }
        }
    }
}
