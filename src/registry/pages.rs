//! A walk over all of etcd's keys, in requests that are each small for etcd.
//!
//! etcd limits a reply by its keys and never by its bytes. For each reply it also counts every key in the range that
//! was asked for. So a page has few keys, and the range is narrowed by a prefix while it has many.

use etcd_client::GetOptions;

/// The most that one reply holds.
const PAGE_BYTES: i64 = 12 << 20;
/// etcd takes no larger request, and so has no larger value.
const MAX_VALUE_BYTES: i64 = 1536 << 10;
const PAGE_KEYS: i64 = PAGE_BYTES / MAX_VALUE_BYTES;
/// Counting so many costs etcd about as much as the request itself.
const RANGE_KEYS: i64 = 1000;
/// As the end of a range, etcd reads this as "no end".
const NO_END: [u8; 1] = [0];

pub struct Cursor {
    /// All keys before this one have been read.
    from: Vec<u8>,
    /// The range holds the keys that share so many bytes with `from`.
    prefix_length: usize,
}

impl Cursor {
    pub fn start() -> Self {
        Self { from: vec![0], prefix_length: 0 }
    }

    pub fn request(&self) -> (Vec<u8>, GetOptions) {
        let end = self.end().unwrap_or(NO_END.into());
        (self.from.clone(), GetOptions::new().with_range(end).with_limit(PAGE_KEYS))
    }

    /// Moves past a page that ends with the key `last`, of the `count` that its range had. `None` ends the walk.
    pub fn after(self, last: Option<&[u8]>, count: i64) -> Option<Self> {
        match last {
            Some(last) if count > PAGE_KEYS => {
                let prefix_length = self.prefix_length + usize::from(count > RANGE_KEYS);
                Some(Self { from: [last, &[0]].concat(), prefix_length: prefix_length.min(last.len()) })
            }
            _ => {
                let from = self.end()?;
                Some(Self { prefix_length: from.len() - 1, from })
            }
        }
    }

    /// The first key after all that have the prefix, if there can be one.
    fn end(&self) -> Option<Vec<u8>> {
        let mut end: Vec<u8> = self.from.iter().copied().take(self.prefix_length).collect();
        loop {
            if let Some(next) = end.pop()?.checked_add(1) {
                end.push(next);
                return Some(end);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use cairn_model::Digest;

    use super::*;

    /// The keys in the order in which they were read, and how many etcd counted on the way.
    fn walk(keys: &[Vec<u8>]) -> (Vec<Vec<u8>>, usize) {
        let place = |bound: &[u8]| keys.partition_point(|key| key.as_slice() < bound);
        let (mut read, mut counted, mut next) = (Vec::new(), 0, Some(Cursor::start()));
        while let Some(cursor) = next {
            let range = &keys[place(&cursor.from)..cursor.end().map_or(keys.len(), |end| place(&end))];
            let page = &range[..range.len().min(PAGE_KEYS as usize)];
            read.extend_from_slice(page);
            counted += range.len();
            next = cursor.after(page.last().map(Vec::as_slice), range.len() as i64);
        }
        (read, counted)
    }

    #[test]
    fn every_key_is_read_once_whatever_its_bytes() {
        let mut keys = BTreeSet::from([Vec::new()]);
        for _ in 0..7 {
            let longer = |key: &Vec<u8>| [0, 1, 0xfe, 0xff].map(|byte| [key.as_slice(), &[byte]].concat());
            keys.extend(keys.iter().flat_map(longer).collect::<Vec<_>>());
        }
        let keys: Vec<_> = keys.into_iter().skip(1).collect();
        assert!(walk(&keys).0 == keys);
    }

    /// With no end to its ranges, etcd would count 6,250 keys for each of these.
    #[test]
    fn etcds_work_does_not_grow_with_the_square_of_the_keys() {
        let name = |number: u32| Digest::of(number.to_be_bytes());
        let key = |number| format!("/registry/secrets/team-{}/release-{:.10}", number % 3, name(number)).into_bytes();
        let keys = Vec::from_iter((0..100_000).map(key).collect::<BTreeSet<_>>());
        let (read, counted) = walk(&keys);
        assert!(read == keys && counted < 200 * keys.len(), "{counted}");
    }
}
