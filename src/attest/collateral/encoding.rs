//! Items as base64 text, for serde.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};

pub mod one {
    use super::*;

    pub fn serialize<S: Serializer>(item: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(item))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        decode(&String::deserialize(deserializer)?)
    }
}

pub mod many {
    use super::*;

    pub fn serialize<S: Serializer>(items: &[Vec<u8>], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(items.iter().map(|item| STANDARD.encode(item)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Vec<u8>>, D::Error> {
        Vec::<String>::deserialize(deserializer)?.iter().map(|text| decode(text)).collect()
    }
}

fn decode<E: Error>(text: &str) -> Result<Vec<u8>, E> {
    let item = STANDARD.decode(text.split_whitespace().collect::<String>());
    let item = item.map_err(|_| E::custom("an item of collateral is not base64; delete it, and fetch it again"))?;
    super::bounded(&item).map_err(E::custom)?;
    Ok(item)
}
