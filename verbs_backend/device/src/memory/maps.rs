//! Which mappings lie under a range of addresses.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

/// The mappings, or else a range that is not worth asking about again soon.
type Found = Result<Vec<Range<usize>>, Range<usize>>;

/// The whole mappings under `range`, if they leave no hole and are all private and anonymous.
/// Any other kind can get new pages from outside this process, by truncation for instance.
pub(super) fn private_mappings(range: &Range<usize>) -> Found {
    let maps = File::open("/proc/self/maps").map_err(|_| 0..usize::MAX)?;
    search(BufReader::new(maps), range)
}

fn search(maps: impl BufRead, range: &Range<usize>) -> Found {
    let (mut found, mut reached) = (Vec::new(), range.start);
    for line in maps.split(b'\n').map_while(Result::ok) {
        let Some((mapping, private)) = parse(&String::from_utf8_lossy(&line)) else { break };
        if mapping.end <= reached {
            continue;
        } else if mapping.start > reached {
            break;
        } else if !private {
            return Err(mapping);
        }
        reached = mapping.end;
        found.push(mapping);
        if reached >= range.end {
            return Ok(found);
        }
    }
    Err(range.clone())
}

/// A line holds the range, permissions, offset, device, inode and name.
fn parse(line: &str) -> Option<(Range<usize>, bool)> {
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let private = fields.next()?.ends_with('p');
    let anonymous = (fields.nth(1)?, fields.next()?) == ("00:00", "0");
    let address = |hex| usize::from_str_radix(hex, 16).ok();
    Some((address(start)?..address(end)?, private && anonymous))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAPS: &[u8] = b"\
1000-3000 rw-p 00000000 fe:00 77     /opt/\xff b
3000-5000 rw-p 00000000 00:00 0
5000-8000 rw-p 00000000 00:00 0      [heap]
9000-a000 rw-p 00000000 00:00 0
a000-b000 rw-s 00000000 00:01 0      /SYSV00000000 (deleted)
";

    #[test]
    fn only_unbroken_private_anonymous_memory_qualifies() {
        assert_eq!(search(MAPS, &(0x3000..0x3001)), Ok(Vec::from_iter(Some(0x3000..0x5000))));
        assert_eq!(search(MAPS, &(0x4fff..0x8000)), Ok(vec![0x3000..0x5000, 0x5000..0x8000]));
        assert_eq!(search(MAPS, &(0x2fff..0x4000)), Err(0x1000..0x3000));
        assert_eq!(search(MAPS, &(0x7000..0x9001)), Err(0x7000..0x9001));
        assert_eq!(search(MAPS, &(0x9000..0xa001)), Err(0xa000..0xb000));
        assert_eq!(search(MAPS, &(0xc000..0xd000)), Err(0xc000..0xd000));
    }
}
