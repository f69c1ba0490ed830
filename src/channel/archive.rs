//! The file of saved evidence: a line with the version, one frame for each node, and the SHA-256 of all that.
//!
//! The digest finds damage. It proves nothing, since anyone can compute it.

use cairn_api as api;
use cairn_attest::Transcript;
use cairn_model::{Digest, Invalid};
use prost::Message;

use super::statement::Statement;

/// 10,000 nodes with a cloud's firmware log of 50 KiB fit.
pub const MAX_BYTES: usize = 512 << 20;
const MAGIC: &str = "cairn saved evidence ";
const VERSION: &str = "1\n";
/// A statement and the largest evidence.
const MAX_FRAME: usize = Statement::MAX_BYTES + (1 << 20);
/// One for each address of the default mesh.
const MAX_FRAMES: usize = 1 << 16;

/// What one connection to a node brought. The first in a file is that to the endpoint; the rest are to members.
#[derive(Clone, PartialEq, Message)]
pub struct Visit {
    #[prost(string, tag = "1")]
    pub endpoint: String,
    /// The ID of the listed member that was sought there.
    #[prost(string, tag = "2")]
    pub member: String,
    #[prost(message, required, tag = "3")]
    pub transcript: Transcript,
    #[prost(message, optional, tag = "4")]
    pub statement: Option<api::SignedStatement>,
    /// Whether the member list was asked for.
    #[prost(bool, tag = "5")]
    pub all: bool,
    /// What went wrong, in the saver's words.
    #[prost(string, tag = "6")]
    pub failure: String,
}

pub fn write(visits: &[Visit]) -> Result<Vec<u8>, Invalid> {
    let mut file = format!("{MAGIC}{VERSION}").into_bytes();
    for visit in visits {
        file.extend(visit.encode_length_delimited_to_vec());
    }
    file.extend(Digest::of(&file).0);
    if file.len() > MAX_BYTES {
        return Err(Invalid(format!("the evidence is over the limit of {MAX_BYTES} bytes; save single nodes")));
    }
    Ok(file)
}

/// The visits, each decoded only when it is reached: a small frame can decode to much.
pub fn read(file: &[u8]) -> Result<impl Iterator<Item = Result<Visit, Invalid>>, Invalid> {
    let Some(versioned) = file.strip_prefix(MAGIC.as_bytes()) else {
        return Err(Invalid("this is not a file that `cairn verify --save` wrote".into()));
    };
    if !versioned.starts_with(VERSION.as_bytes()) {
        return Err(Invalid("this evidence is in another version of the format; use the release that saved it".into()));
    }
    let content = file.split_last_chunk().filter(|(content, digest)| Digest::of(content).0 == **digest);
    let mut rest = content.and_then(|(content, _)| content.get(MAGIC.len() + VERSION.len()..)).ok_or_else(damaged)?;
    let mut frames = Vec::new();
    while !rest.is_empty() {
        let length = prost::decode_length_delimiter(&mut rest).map_err(|_| damaged())?;
        if length > MAX_FRAME || frames.len() == MAX_FRAMES {
            return Err(Invalid(format!("saved evidence has at most {MAX_FRAMES} entries of {MAX_FRAME} bytes")));
        }
        frames.push(rest.split_off(..length).ok_or_else(damaged)?);
    }
    Ok(frames.into_iter().map(|frame| Visit::decode(frame).map_err(|_| damaged())))
}

fn damaged() -> Invalid {
    Invalid("the saved evidence is cut short or damaged; copy it again".into())
}
