//! The Kubernetes programs in an image.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Digest, Invalid, text};
use crate::text::quoted;

/// A Kubernetes version and the digest of each of its programs.
///
/// An image states them in its `os-release`, which is both in the root file system and in the UKI.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Components {
    /// Such as `v1.34.3`.
    pub version: String,
    /// By the name of the program, such as `kube-apiserver`.
    #[serde(default)]
    pub components: BTreeMap<String, Digest>,
}

/// What an image's `os-release` says of its programs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImagePrograms {
    pub kubernetes: Components,
    /// Such as `3.7.5`.
    pub etcd_version: String,
}

impl ImagePrograms {
    const ETCD_KEY: &str = "CAIRN_ETCD_VERSION=";

    pub fn from_os_release(text: &str) -> Result<Self, Invalid> {
        let kubernetes = Components::from_os_release(text)?;
        let etcd = text.lines().find_map(|line| line.strip_prefix(Self::ETCD_KEY));
        let etcd = etcd.ok_or_else(|| Invalid("the image names no etcd; build it with `cairn image build`".into()))?;
        Ok(Self { kubernetes, etcd_version: etcd.trim_matches('"').to_owned() })
    }

    pub fn to_os_release(&self) -> String {
        format!("{}{}{}\n", self.kubernetes.to_os_release(), Self::ETCD_KEY, self.etcd_version)
    }
}

impl Components {
    const VERSION_KEY: &str = "CAIRN_KUBERNETES_VERSION";
    const COMPONENT_PREFIX: &str = "CAIRN_COMPONENT_";

    pub fn from_os_release(text: &str) -> Result<Self, Invalid> {
        let mut version = None;
        let mut components = BTreeMap::new();
        for (key, value) in text.lines().filter_map(|line| line.split_once('=')) {
            let value = value.trim_matches('"');
            if key == Self::VERSION_KEY {
                version = Some(value.to_owned());
            } else if let Some(name) = key.strip_prefix(Self::COMPONENT_PREFIX) {
                components.insert(name.to_ascii_lowercase().replace('_', "-"), value.parse()?);
            }
        }
        let foreign = || Invalid("the image names no Kubernetes version; build it with `cairn image build`".into());
        Ok(Self { version: version.ok_or_else(foreign)?, components })
    }

    /// The lines to add to an `os-release`.
    pub fn to_os_release(&self) -> String {
        let lines = self.components.iter().map(|(name, digest)| {
            format!("{}{}={digest}\n", Self::COMPONENT_PREFIX, name.to_ascii_uppercase().replace('-', "_"))
        });
        format!("{}={}\n{}", Self::VERSION_KEY, self.version, lines.collect::<String>())
    }

    /// One digest that stands for the version and all of its programs.
    pub fn reference(&self) -> Digest {
        Digest::of(self.to_os_release())
    }

    /// Checks that an image has all that `self` expects.
    pub fn check_against(&self, image: &Self) -> Result<(), Invalid> {
        if self.version.trim_start_matches('v') != image.version.trim_start_matches('v') {
            let (expected, found) = (&self.version, &image.version);
            return Err(Invalid(format!(
                "Kubernetes {} was asked for, but the image has {found}; correct cluster.toml or boot another image",
                quoted(expected)
            )));
        }
        for (name, expected) in &self.components {
            let found = image.components.get(name);
            if found != Some(expected) {
                let meant = text::closest(name, image.components.keys().map(String::as_str));
                let meant = meant.map(|meant| format!(" (did you mean `{meant}`?)")).unwrap_or_default();
                let found = found.map_or(format!("no such component{meant}"), Digest::to_string);
                return Err(Invalid(format!(
                    "component {} should be {expected}, but the image has {found}; correct cluster.toml or boot another image",
                    quoted(name)
                )));
            }
        }
        Ok(())
    }
}
