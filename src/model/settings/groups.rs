//! Labels and taints for the nodes whose names match.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Settings, is_listed, is_plain, matches, refusal};
use crate::names::is_label;
use crate::text::quoted;
use crate::{Invalid, NodeName, Role, serde_as_text};

const MAX_GROUPS: usize = 100;
const MAX_NAME: usize = 63;
const MAX_DOMAIN: usize = 253;

const RESERVED_DOMAINS: [&str; 3] = ["kubernetes.io", "k8s.io", "cairn.io"];
/// Within the reserved domains.
const ALLOWED_LABELS: &str = "node-role.kubernetes.io/* node-restriction.kubernetes.io/* topology.kubernetes.io/* \
    node.kubernetes.io/instance-type node.kubernetes.io/exclude-from-external-load-balancers";
const ALLOWED_TAINTS: &str = "node-role.kubernetes.io/*";
const REFUSED: &[(&str, &str)] = &[
    ("node-role.kubernetes.io/control-plane node-role.kubernetes.io/master", "only a node's record gives its role"),
    ("node-restriction.kubernetes.io/cairn* cairn.io/*", "Cairn's own marks show what a node has proved"),
    ("kubernetes.io/*", "the kubelet states it"),
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    /// Names of nodes. One that ends in `*` stands for all that begin like it.
    pub nodes: Vec<String>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    #[serde(default)]
    pub taints: Vec<Taint>,
}

/// Written as `KEY=VALUE:EFFECT` or `KEY:EFFECT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

/// What all of a node's groups give it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

impl Settings {
    /// A later group overrides an earlier one. A control plane gets no taint, since the cluster's DNS runs there.
    pub fn membership(&self, name: &NodeName, role: Role) -> Membership {
        let mut found = Membership::default();
        let holds = |group: &&Group| group.nodes.iter().any(|pattern| matches(pattern, name.as_str()));
        for group in self.node_groups.iter().filter(holds) {
            found.labels.extend(group.labels.clone());
            for taint in group.taints.iter().filter(|_| role == Role::Worker) {
                found.taints.retain(|earlier| (&earlier.key, &earlier.effect) != (&taint.key, &taint.effect));
                found.taints.push(taint.clone());
            }
        }
        found
    }
}

pub fn check(groups: &[Group]) -> Result<(), Invalid> {
    if groups.len() > MAX_GROUPS {
        return Err(Invalid(format!("settings.node_groups takes at most {MAX_GROUPS} entries")));
    }
    let is_pattern = |text: &String| match text.strip_suffix('*') {
        Some(start) => is_label(&format!("{start}a")),
        None => is_label(text),
    };
    for Group { nodes, labels, taints } in groups {
        if nodes.is_empty() || !nodes.iter().all(is_pattern) {
            let wanted = "names in lower case, or their beginnings such as \"gpu-*\"";
            return Err(Invalid(format!("settings.node_groups: `nodes` takes {wanted}")));
        }
        labels.iter().try_for_each(|(key, value)| check_mark(key, value, ALLOWED_LABELS))?;
        taints.iter().try_for_each(|taint| check_mark(&taint.key, &taint.value, ALLOWED_TAINTS))?;
    }
    Ok(())
}

fn check_mark(key: &str, value: &str, allowed: &str) -> Result<(), Invalid> {
    let is_name = |text: &str| is_plain(text, MAX_NAME, "-_.") && text.trim_matches(['-', '_', '.']) == text;
    let (domain, name) = key.split_once('/').map_or((None, key), |(domain, name)| (Some(domain), name));
    let is_domain = |domain: &str| domain.len() <= MAX_DOMAIN && domain.split('.').all(is_label);
    let is_valid = domain.is_none_or(is_domain) && is_name(name) && (value.is_empty() || is_name(value));
    if !is_valid {
        return Err(Invalid(format!(
            "settings.node_groups: in {} = {}, the key after any DOMAIN/ and the value \
             take up to {MAX_NAME} letters, digits and inner `-_.`",
            quoted(key),
            quoted(value)
        )));
    }
    let domain = format!(".{}", domain.unwrap_or_default());
    let is_reserved = RESERVED_DOMAINS.iter().any(|reserved| domain.ends_with(&format!(".{reserved}")));
    if REFUSED.iter().any(|(list, _)| is_listed(list, key)) || (is_reserved && !is_listed(allowed, key)) {
        return Err(refusal("node_groups", key, REFUSED, &[]));
    }
    Ok(())
}

impl FromStr for Taint {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        const EFFECTS: &str = "NoSchedule PreferNoSchedule NoExecute";
        let (mark, effect) =
            text.split_once(':').filter(|(_, effect)| is_listed(EFFECTS, effect)).ok_or_else(|| {
                Invalid(format!("{} is not a taint: write KEY=VALUE:EFFECT, with one of {EFFECTS}", quoted(text)))
            })?;
        let (key, value) = mark.split_once('=').unwrap_or((mark, ""));
        Ok(Self { key: key.into(), value: value.into(), effect: effect.into() })
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, value, effect } = self;
        write!(f, "{key}{}{value}:{effect}", if value.is_empty() { "" } else { "=" })
    }
}

serde_as_text!(Taint);
