//! Names that are safe in DNS, Kubernetes, paths and arguments.

use std::fmt;
use std::str::FromStr;

use super::{Invalid, serde_as_text};
use crate::text::quoted;

const MAX_LABEL: usize = 63;

/// Whether `text` is an RFC 1123 label in lower case.
pub(super) fn is_label(text: &str) -> bool {
    (1..=MAX_LABEL).contains(&text.len())
        && text.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
        && !text.starts_with('-')
        && !text.ends_with('-')
}

macro_rules! label {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                let name = text.trim().to_ascii_lowercase();
                if !is_label(&name) {
                    return Err(Invalid(format!(
                        "{} is not a {}: use 1 to {MAX_LABEL} letters, digits and inner hyphens", quoted(text),
                        $what
                    )));
                }
                Ok(Self(name))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        serde_as_text!($name);
    };
}

label!(ClusterName, "cluster name");
label!(OperatorName, "name for an operator");
label!(
    /// A node's name in the registry and in Kubernetes.
    NodeName, "node name"
);
label!(VolumeName, "volume name");
label!(Namespace, "namespace");

impl Namespace {
    /// Every cluster has it, and it holds no pod.
    pub const NODE_LEASES: &str = "kube-node-lease";
}

impl NodeName {
    /// Makes a name from a host name that nobody checked, such as DHCP's.
    pub fn from_hostname(hostname: &str) -> Option<Self> {
        let first = hostname.trim().split('.').next()?;
        let safe = first.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' });
        let label: String = safe.skip_while(|c| *c == '-').take(MAX_LABEL).collect();
        label.trim_end_matches('-').parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_names_are_normalised() {
        let name = |text: &str| NodeName::from_hostname(text).map(|name| name.0);
        assert_eq!(name("Web_01.Example.COM.").as_deref(), Some("web-01"));
        assert_eq!(name(&format!("{}-b", "a".repeat(62))), Some("a".repeat(62)));
        assert_eq!(name("__"), None);
    }

    #[test]
    fn a_name_cannot_be_a_flag_a_path_or_yaml() {
        for text in ["", "-x", "a/b", "..", "a: b", "a\nb", &"a".repeat(64)] {
            assert!(text.parse::<NodeName>().is_err(), "{text}");
        }
    }
}
