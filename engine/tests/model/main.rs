//! The engine against models of what it should do, over the simulator and over shared memory.

mod av;
mod cluster;
mod frames;
mod messages;
mod protocol;
mod rma;
mod stranger;
