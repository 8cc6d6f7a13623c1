//! What one member does for one collective, as plain data.
//!
//! Every schedule finishes even if no send ends before its receive is posted, touches no memory
//! that a transfer under way is using, and posts the receives from a member in the order of that
//! member's sends. Lengths are in elements, and a length of zero changes no pattern of messages.

use std::ops::Range;

use super::Kind;

/// From this many bytes on, an allreduce saves bandwidth at the price of twice the rounds.
const LONG_REDUCTION: usize = 16 * 1024;
/// Up to this many bytes for each member, an all-to-all saves messages by relaying them.
const SHORT_BLOCK: usize = 256;
/// A direct all-to-all talks to this many members at once.
const FAN_OUT: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    /// Never written.
    Input,
    Output,
    Scratch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub area: Area,
    pub offset: usize,
    pub len: usize,
}

impl Place {
    fn part(self, range: Range<usize>) -> Self {
        debug_assert!(range.end <= self.len);
        Self { offset: self.offset + range.start, len: range.len(), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Send(usize, Place),
    Receive(usize, Place),
    /// Ends a round: every send and receive before it has to finish.
    Wait,
    Copy {
        to: Place,
        from: Place,
    },
    /// `left = left op right`.
    Reduce {
        left: Place,
        right: Place,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub kind: Kind,
    pub size: usize,
    pub rank: usize,
    pub root: usize,
    /// The elements of one member's block. `count * size` bytes must fit an `isize` twice.
    pub count: usize,
    /// The bytes of one element.
    pub width: usize,
}

#[derive(Debug)]
pub struct Schedule {
    pub steps: Vec<Step>,
    /// The length of each [`Area`].
    pub lens: [usize; 3],
}

impl Shape {
    /// The elements that this member gives, and those that it gets.
    pub fn lens(&self) -> [usize; 2] {
        let (one, all) = (self.count, self.count * self.size);
        let at_root = |len| if self.rank == self.root { len } else { 0 };
        match self.kind {
            Kind::Barrier => [0, 0],
            Kind::Broadcast => [at_root(one), one - at_root(one)],
            Kind::AllToAll => [all, all],
            Kind::AllReduce => [one, one],
            Kind::AllGather => [one, all],
            Kind::ReduceScatter => [all, one],
            Kind::Reduce => [one, at_root(one)],
            Kind::Scatter => [at_root(all), one],
            Kind::Gather => [one, at_root(all)],
        }
    }

    pub fn schedule(self) -> Schedule {
        let [given, got] = self.lens();
        let mut plan = Plan {
            shape: self,
            input: Place { area: Area::Input, offset: 0, len: given },
            output: Place { area: Area::Output, offset: 0, len: got },
            scratch: 0,
            steps: Vec::new(),
        };
        match self.kind {
            Kind::Barrier | Kind::AllGather => plan.all_gather(),
            Kind::Broadcast => plan.broadcast(),
            Kind::AllToAll if self.count * self.width <= SHORT_BLOCK => plan.relayed_all_to_all(),
            Kind::AllToAll => plan.direct_all_to_all(),
            Kind::AllReduce => plan.all_reduce(),
            Kind::ReduceScatter => plan.reduce_scatter(),
            Kind::Reduce => plan.reduce(),
            Kind::Scatter => plan.scatter(),
            Kind::Gather => plan.gather(),
        }
        plan.wait();
        Schedule { steps: plan.steps, lens: [given, got, plan.scratch] }
    }

    /// This member's place in a tree of depth ⌈log₂ size⌉. Each subtree is a run of ranks, so
    /// blocks travel in one piece whichever member is the root.
    fn tree(&self) -> Node {
        let mut node = Node { parent: None, ranks: 0..self.size, children: Vec::new() };
        let (mut ranks, mut head) = (0..self.size, self.root);
        while ranks.len() > 1 {
            let middle = ranks.start + ranks.len() / 2;
            let (lower, upper) = (ranks.start..middle, middle..ranks.end);
            let (kept, given) = if head < middle { (lower, upper) } else { (upper, lower) };
            if given.contains(&self.rank) {
                if given.start == self.rank {
                    (node.parent, node.ranks) = (Some(head), given.clone());
                }
                (head, ranks) = (given.start, given);
            } else {
                if head == self.rank {
                    node.children.push(given);
                }
                ranks = kept;
            }
        }
        node
    }
}

struct Node {
    parent: Option<usize>,
    /// This member and all below it.
    ranks: Range<usize>,
    /// The subtrees, largest first. The first rank of each is the child.
    children: Vec<Range<usize>>,
}

/// The largest hypercube in a group. Each member beyond its size is paired with a corner.
#[derive(Clone, Copy)]
struct Cube {
    corners: usize,
    pairs: usize,
}

impl Cube {
    fn new(size: usize) -> Self {
        let corners = 1 << size.ilog2();
        Self { corners, pairs: size - corners }
    }

    fn rank(self, corner: usize) -> usize {
        corner + corner.min(self.pairs)
    }

    fn corner(self, rank: usize) -> usize {
        rank - (rank / 2).min(self.pairs)
    }

    fn is_paired(self, rank: usize) -> bool {
        rank < 2 * self.pairs
    }
}

/// The powers of two below `limit`.
fn distances(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().ilog2()).map(|power| 1 << power)
}

struct Plan {
    shape: Shape,
    input: Place,
    output: Place,
    scratch: usize,
    steps: Vec<Step>,
}

impl Plan {
    fn scratch(&mut self, len: usize) -> Place {
        self.scratch += len;
        Place { area: Area::Scratch, offset: self.scratch - len, len }
    }

    fn blocks(&self, place: Place, blocks: Range<usize>) -> Place {
        place.part(blocks.start * self.shape.count..blocks.end * self.shape.count)
    }

    fn block(&self, place: Place, block: usize) -> Place {
        self.blocks(place, block..block + 1)
    }

    fn send(&mut self, to: usize, place: Place) {
        self.steps.push(Step::Send(to, place));
    }

    fn receive(&mut self, from: usize, place: Place) {
        self.steps.push(Step::Receive(from, place));
    }

    fn wait(&mut self) {
        if self.steps.last() != Some(&Step::Wait) {
            self.steps.push(Step::Wait);
        }
    }

    fn exchange(&mut self, with: usize, given: Place, got: Place) {
        self.receive(with, got);
        self.send(with, given);
        self.wait();
    }

    fn copy(&mut self, to: Place, from: Place) {
        if to != from && to.len > 0 {
            self.steps.push(Step::Copy { to, from });
        }
    }

    fn combine(&mut self, left: Place, right: Place) {
        self.steps.push(Step::Reduce { left, right });
    }

    /// The members `distance` ahead of this one and behind it, on a ring.
    fn neighbours(&self, distance: usize) -> (usize, usize) {
        let Shape { rank, size, .. } = self.shape;
        ((rank + distance) % size, (rank + size - distance) % size)
    }

    /// Dissemination: each round doubles the run of blocks that a member has. With no data it is
    /// a barrier.
    fn all_gather(&mut self) {
        let Shape { rank, size, kind, .. } = self.shape;
        if kind == Kind::Barrier {
            self.shape.count = 0;
        }
        self.copy(self.block(self.output, rank), self.input);
        for distance in distances(size) {
            let (ahead, behind) = self.neighbours(distance);
            let len = if kind == Kind::Barrier { 1 } else { distance.min(size - distance) };
            // A run that passes the last rank goes as two messages, which spares a rotation.
            let pieces = |first: usize| {
                let both = [first..size.min(first + len), 0..(first + len).saturating_sub(size)];
                both.into_iter().filter(|piece| !piece.is_empty())
            };
            pieces(ahead).for_each(|piece| self.receive(ahead, self.blocks(self.output, piece)));
            pieces(rank).for_each(|piece| self.send(behind, self.blocks(self.output, piece)));
            self.wait();
        }
    }

    fn broadcast(&mut self) {
        let (node, mut data) = (self.shape.tree(), self.input);
        if let Some(parent) = node.parent {
            data = self.output;
            self.receive(parent, data);
            self.wait();
        }
        node.children.iter().for_each(|child| self.send(child.start, data));
    }

    /// Where a member other than the root keeps its subtree's blocks. A leaf needs only `own`.
    fn subtree(&mut self, node: &Node, own: Place) -> Place {
        if node.children.is_empty() { own } else { self.scratch(node.ranks.len() * own.len) }
    }

    fn scatter(&mut self) {
        let (node, mut held) = (self.shape.tree(), self.input);
        if let Some(parent) = node.parent {
            held = self.subtree(&node, self.output);
            self.receive(parent, held);
            self.wait();
        }
        let first = node.ranks.start;
        for child in node.children {
            self.send(child.start, self.blocks(held, child.start - first..child.end - first));
        }
        self.copy(self.output, self.block(held, self.shape.rank - first));
    }

    fn gather(&mut self) {
        let node = self.shape.tree();
        let held = node.parent.map_or(self.output, |_| self.subtree(&node, self.input));
        let first = node.ranks.start;
        for child in node.children {
            self.receive(child.start, self.blocks(held, child.start - first..child.end - first));
        }
        self.copy(self.block(held, self.shape.rank - first), self.input);
        self.wait();
        node.parent.into_iter().for_each(|parent| self.send(parent, held));
    }

    fn reduce(&mut self) {
        let (node, count) = (self.shape.tree(), self.shape.count);
        let (total, arrived) = match (node.parent, node.children.is_empty()) {
            (None, true) => return self.copy(self.output, self.input),
            (Some(parent), true) => return self.send(parent, self.input),
            (None, false) => (self.output, self.scratch(count)),
            (Some(_), false) => (self.scratch(count), self.scratch(count)),
        };
        self.copy(total, self.input);
        for child in node.children.iter().rev() {
            self.receive(child.start, arrived);
            self.wait();
            self.combine(total, arrived);
        }
        node.parent.into_iter().for_each(|parent| self.send(parent, total));
    }

    /// If this member is not a corner, leaves all the work to the corner that it is paired with.
    fn delegate(&mut self, cube: Cube) -> bool {
        let rank = self.shape.rank;
        let delegates = cube.is_paired(rank) && rank % 2 == 1;
        if delegates {
            self.exchange(rank - 1, self.input, self.output);
        }
        delegates
    }

    /// Starts `total` with the inputs that this corner stands for, and returns as much spare room.
    fn absorb(&mut self, cube: Cube, total: Place) -> Place {
        let spare = self.scratch(if self.shape.size > 1 { total.len } else { 0 });
        self.copy(total, self.input);
        if cube.is_paired(self.shape.rank) {
            self.receive(self.shape.rank + 1, spare);
            self.wait();
            self.combine(total, spare);
        }
        spare
    }

    /// For each dimension of the cube, the member across it, and the elements that our side and
    /// its side answer for. `start` gives the first element of a corner's share.
    fn sides(
        &self,
        cube: Cube,
        start: impl Fn(usize) -> usize,
    ) -> Vec<(usize, Range<usize>, Range<usize>)> {
        let corner = cube.corner(self.shape.rank);
        let side = |corner: usize, len: usize| {
            let first = corner & !(len - 1);
            start(first)..start(first + len)
        };
        let across = |bit| (cube.rank(corner ^ bit), side(corner, bit), side(corner ^ bit, bit));
        distances(cube.corners).map(across).collect()
    }

    /// Recursive halving: leaves each corner with its share of `total` fully reduced.
    fn halve(&mut self, sides: &[(usize, Range<usize>, Range<usize>)], total: Place, spare: Place) {
        for (partner, ours, theirs) in sides.iter().rev().cloned() {
            let arrived = spare.part(0..ours.len());
            self.exchange(partner, total.part(theirs), arrived);
            self.combine(total.part(ours), arrived);
        }
    }

    /// Every member gets the same bits: either one member works out an element and the rest copy
    /// it, or all work it out with the same operands on the same sides.
    fn all_reduce(&mut self) {
        let Shape { rank, size, count, width, .. } = self.shape;
        let cube = Cube::new(size);
        if self.delegate(cube) {
            return;
        }
        let (mut total, mut spare) = (self.output, self.absorb(cube, self.output));
        let sides = self.sides(cube, |corner| count * corner / cube.corners);
        if count * width >= LONG_REDUCTION {
            self.halve(&sides, total, spare);
            for (partner, ours, theirs) in sides {
                self.exchange(partner, total.part(ours), total.part(theirs));
            }
        } else {
            for (partner, ..) in sides {
                self.exchange(partner, total, spare);
                if partner < rank {
                    (total, spare) = (spare, total);
                }
                self.combine(total, spare);
            }
        }
        self.copy(self.output, total);
        if cube.is_paired(rank) {
            self.send(rank + 1, self.output);
        }
    }

    fn reduce_scatter(&mut self) {
        let Shape { rank, size, count, .. } = self.shape;
        let cube = Cube::new(size);
        if self.delegate(cube) {
            return;
        }
        let total = self.scratch(self.input.len);
        let spare = self.absorb(cube, total);
        self.halve(&self.sides(cube, |corner| cube.rank(corner) * count), total, spare);
        if cube.is_paired(rank) {
            self.send(rank + 1, self.block(total, rank + 1));
        }
        self.copy(self.output, self.block(total, rank));
    }

    /// Bruck's algorithm: a block that has `n` members to go makes one hop for each bit of `n`.
    fn relayed_all_to_all(&mut self) {
        let Shape { size, count, .. } = self.shape;
        let (given, got) = (self.scratch(size / 2 * count), self.scratch(size / 2 * count));
        // Such a block always waits where the one from `n` members behind belongs in the end.
        let resting = |plan: &Self, n| plan.block(plan.output, plan.neighbours(n).1);
        for n in 0..size {
            self.copy(resting(self, n), self.block(self.input, self.neighbours(n).0));
        }
        for distance in distances(size) {
            let (ahead, behind) = self.neighbours(distance);
            let moving = (0..size).filter(|n| n & distance != 0).enumerate();
            let len = moving.clone().count();
            moving.clone().for_each(|(at, n)| self.copy(self.block(given, at), resting(self, n)));
            self.receive(behind, self.blocks(got, 0..len));
            self.send(ahead, self.blocks(given, 0..len));
            self.wait();
            moving.for_each(|(at, n)| self.copy(resting(self, n), self.block(got, at)));
        }
    }

    fn direct_all_to_all(&mut self) {
        let Shape { rank, size, .. } = self.shape;
        self.copy(self.block(self.output, rank), self.block(self.input, rank));
        for distance in 1..size {
            let (ahead, behind) = self.neighbours(distance);
            self.receive(behind, self.block(self.output, behind));
            self.send(ahead, self.block(self.input, ahead));
            if distance % FAN_OUT == 0 {
                self.wait();
            }
        }
    }
}
