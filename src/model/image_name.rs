//! The name of a container image, read as containerd reads it.

use std::fmt;
use std::str::FromStr;

use super::{Digest, Endpoint, Invalid, serde_as_text};

const MAX_TAG_BYTES: usize = 128;

/// `[REGISTRY/]REPOSITORY[:TAG][@sha256:DIGEST]`. With a digest, the tag is only a reminder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageName {
    /// `HOST` or `HOST:PORT`.
    pub registry: String,
    pub repository: String,
    pub tag: Option<String>,
    pub digest: Option<Digest>,
}

impl ImageName {
    pub const DOCKER_HUB: &str = "docker.io";

    pub fn is_in_repository_of(&self, other: &Self) -> bool {
        (&self.registry, &self.repository) == (&other.registry, &other.repository)
    }
}

impl FromStr for ImageName {
    type Err = Invalid;

    /// The text is not shown: a login may have been written into it.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let wrong =
            || Invalid("write an image as REGISTRY/NAME:TAG or REGISTRY/NAME@sha256:DIGEST, in lower case".into());
        let (name, digest) = match text.split_once("@sha256:") {
            Some((name, digits)) => {
                let digest = digits.parse().ok().filter(|digest: &Digest| digest.to_string() == digits);
                (name, Some(digest.ok_or_else(wrong)?))
            }
            None => (text, None),
        };
        let (registry, path) = match name.split_once('/') {
            Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => (first, rest),
            _ => (Self::DOCKER_HUB, name),
        };
        let (repository, tag) = path.split_once(':').map_or((path, None), |(name, tag)| (name, Some(tag)));

        let is_word = |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        let is_part =
            |part: &str| is_word(part) && part.starts_with(char::is_alphanumeric) && part == part.to_lowercase();
        let is_tag =
            |tag: &str| is_word(tag) && (1..=MAX_TAG_BYTES).contains(&tag.len()) && !tag.starts_with(['-', '.']);
        if registry.parse::<Endpoint>().is_err() || !repository.split('/').all(is_part) || !tag.is_none_or(is_tag) {
            return Err(wrong());
        }
        let is_official = registry == Self::DOCKER_HUB && !repository.contains('/');
        Ok(Self {
            registry: registry.to_owned(),
            repository: if is_official { format!("library/{repository}") } else { repository.to_owned() },
            tag: tag.map(str::to_owned),
            digest,
        })
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry, self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(f, "@sha256:{digest}"))
    }
}

serde_as_text!(ImageName);
