//! What a slot takes from an image's file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use cairn_model::Digest;
use sha2::{Digest as _, Sha256};

use super::{CHUNK_BYTES, Manifest, Slots, chunks};

#[derive(Clone)]
pub struct Payload {
    pub manifest: Manifest,
    file: Arc<File>,
    extents: [Range<u64>; 2],
    uki: Arc<Vec<u8>>,
}

impl Payload {
    pub fn open(path: &Path, root_hash: Digest) -> Result<Self> {
        let file = File::open(path)?;
        let slots = Slots::open(&file, root_hash)?;
        let uki = slots.esp.read(&slots.entries(slots.running)?.pop().context("the image has no UKI")?.name)?;
        let [root, verity] = slots.slots[slots.running].extents.clone();
        let extents = [trimmed(&file, root)?, trimmed(&file, verity)?];
        let lengths = [extents[0].end - extents[0].start, extents[1].end - extents[1].start, uki.len() as u64];
        let manifest = Manifest { root_hash, lengths, digest: Digest::ZERO };
        let mut payload = Self { manifest, file: Arc::new(file.try_clone()?), extents, uki: Arc::new(uki) };
        let mut hash = Sha256::new();
        for chunk in payload.clone().into_chunks() {
            hash.update(chunk?);
        }
        payload.manifest.digest = Digest(hash.finalize().into());
        Ok(payload)
    }

    pub fn into_chunks(self) -> impl Iterator<Item = io::Result<Vec<u8>>> + Send {
        let Self { file, extents, uki, .. } = self;
        let partitions = extents.into_iter().flat_map(chunks).map(move |chunk| read(&file, &chunk));
        let parts = chunks(0..uki.len() as u64);
        partitions.chain(parts.map(move |part| Ok(uki[part.start as usize..part.end as usize].to_vec())))
    }
}

/// Without the chunks of zeros at its end.
fn trimmed(file: &File, extent: Range<u64>) -> io::Result<Range<u64>> {
    let (zeros, mut end) = (vec![0; CHUNK_BYTES], extent.start);
    for chunk in chunks(extent.clone()) {
        if !zeros.starts_with(&read(file, &chunk)?) {
            end = chunk.end;
        }
    }
    Ok(extent.start..end)
}

fn read(file: &File, chunk: &Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (chunk.end - chunk.start) as usize];
    file.read_exact_at(&mut bytes, chunk.start).map(|()| bytes)
}
