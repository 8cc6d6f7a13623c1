//! Writes garbage into a segment that is in use, at the places that docs/protocol.md gives. The
//! fuzzer shares this file.
//!
//! A word that names a System V id gets one of ours or an impossible one, so that no other
//! program's segment is ever looked at.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use shm_backend::Shm;
use transport::contract::Party;
use transport::{MAX_FRAME, Notify, Transport};

pub const RINGS: usize = 10;
const LONGEST_FRAME: usize = 32_896;
const STATE: usize = 48;
const INBOX: usize = 256;
const FIRST_RING: usize = 156_416;
const RING: usize = 9_728;
const FIRST_BUFFER: usize = FIRST_RING + RINGS * RING;
pub const BUFFERS: usize = 8;
const BUFFER: usize = 33_024;
const _: () = assert!((FIRST_BUFFER + BUFFERS * BUFFER).next_multiple_of(4096) == Shm::SEGMENT_LEN);

fn segment_id(party: &Party<Shm>) -> u32 {
    u32::from_le_bytes(party.address.local) - 1
}

/// Takes a step for each 8 bytes of `script`. Returns how many records were found malformed.
pub fn corrupt(script: &[u8]) -> u64 {
    let (a, b, _) = Party::pair(|who| Shm::open(who, true).unwrap());
    // SAFETY: the kernel picks an unused address.
    let start = unsafe { libc::shmat(segment_id(&b) as i32, std::ptr::null(), 0) };
    assert_ne!(start.addr(), usize::MAX);
    // SAFETY: the segment is that long and stays attached until below, and any bytes will do.
    let words: &[AtomicU64] =
        unsafe { std::slice::from_raw_parts(start.cast(), Shm::SEGMENT_LEN / 8) };
    let write = |at: usize, value| words[at / 8].store(value, Relaxed);
    let mut parties = [a, b];
    for &[step, x, y, z, ref rest @ ..] in script.as_chunks::<8>().0 {
        let (value, pick) = (u64::from(u32::from_le_bytes(*rest)), usize::from(x));
        let (fifo, lines) = match pick % 4 {
            0 => (FIRST_RING, 128),
            1 => (FIRST_RING + pick % RINGS * RING, 128),
            _ => (INBOX, 1920),
        };
        let (side, address) = (usize::from(y % 2), parties[usize::from(z % 8 != 0)].address);
        let sender = (parties[side].who.endpoint, segment_id(&parties[side]));
        let party = &mut parties[side];
        match step % 16 {
            0..5 => {
                let Ok(to) = party.transport.connect(&address) else { continue };
                let len = 1 + value as usize % if x < 16 { MAX_FRAME } else { 100 };
                for _ in 0..=z / 16 {
                    let frame = &[u8::MAX; MAX_FRAME][..len];
                    _ = party.transport.send(to, frame, &[], Notify::Processed(value));
                }
            }
            5..9 => _ = party.transport.poll(&mut party.record),
            9 => party.transport.tick(Instant::now()),
            10..15 => {
                // A record that is stamped as published, at the head or just past it.
                let position = words[fifo / 8].load(Relaxed).wrapping_add((z % 4 / 3).into());
                let at = fifo + 256 + (position % lines) as usize * 64;
                let (endpoint, id) = if y < 192 { sender } else { (value % 4, u32::MAX) };
                // A descriptor is mostly of the right length, and names one of 32 places.
                let (is_descriptor, descriptor) = (value >> 8 & 1, value | u64::from(y % 32) << 32);
                let shape = match z {
                    0..96 if is_descriptor == 1 => {
                        value & 15 | if fifo == INBOX { 21 } else { 5 } << 16
                    }
                    0..128 => value & 0x001f_000f,
                    _ => value,
                };
                write(at, u64::from((position as u32) << 2 | 2) | is_descriptor | shape << 32);
                write(at + 8, if fifo == INBOX { endpoint } else { descriptor });
                write(at + 16, u64::from(id) | u64::from(x / 16) << 48);
                write(at + 24, descriptor);
            }
            _ => match z % 16 {
                0 => write(STATE, value % 5),
                1..5 => write(fifo + 128, value << 32),
                5 => write(FIRST_BUFFER + pick % BUFFERS * BUFFER, value % 2),
                other => {
                    let at = fifo + [0, 136, 144][usize::from(other % 3)];
                    let near = words[at / 8].load(Relaxed).wrapping_add(value % 9).wrapping_sub(4);
                    write(at, if y < 192 { near } else { !value });
                }
            },
        }
        let frames = &mut parties[side].record.frames;
        assert!(frames.drain(..).all(|(_, frame)| frame.len() <= LONGEST_FRAME));
    }
    parties.iter_mut().for_each(|party| party.transport.close(Instant::now()));
    // SAFETY: `words` is not used again.
    unsafe { libc::shmdt(start) };
    parties[1].counter("shm_malformed")
}
