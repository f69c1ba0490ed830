//! Who the owner and operators are to Kubernetes, and what they may do there.

use std::time::Duration;

use anyhow::Result;
use cairn_model::{ClusterSpec, Level, Operator, OperatorId, ports};
use zeroize::Zeroizing;

use super::client::{self, ADMIN_GROUP, OWNER_USER};
use super::pki::{Pki, Subject};

/// A user has the name after it, and a group the ID. A name can be used again after a revocation; an ID cannot.
pub(super) const PREFIX: &str = "cairn:operator:";
const READER_GROUP: &str = "cairn:readers";
/// A group has the series after it.
const SERIES_PREFIX: &str = "cairn:owner:";

/// Whom a kubeconfig is issued to.
pub enum Holder {
    Owner { series: Option<String> },
    Operator(Operator),
}

/// Whom a kubeconfig names, as far as a revocation goes.
pub enum Person {
    /// Only the registry's series counts, and each revocation begins another. The first has no name.
    Owner {
        series: Option<String>,
    },
    Operator(OperatorId),
}

impl Holder {
    pub fn user_name(&self) -> String {
        match self {
            Self::Owner { .. } => OWNER_USER.into(),
            Self::Operator(operator) => format!("{PREFIX}{}", operator.name),
        }
    }
}

impl Person {
    /// From the user and the groups of a certificate.
    pub fn of(user: &str, groups: &[String]) -> Option<Self> {
        let after = |prefix: &str| groups.iter().find_map(|group| group.strip_prefix(prefix));
        if user == OWNER_USER {
            return Some(Self::Owner { series: after(SERIES_PREFIX).map(Into::into) });
        }
        after(PREFIX)?.parse().ok().map(Self::Operator)
    }
}

/// Nobody is put in `system:masters`, about whom the API server asks no authorizer.
pub fn kubeconfig(pki: &Pki, spec: &ClusterSpec, holder: &Holder, lifetime: Duration) -> Result<Zeroizing<String>> {
    let (group, identity) = match holder {
        Holder::Owner { series } => (ADMIN_GROUP, series.as_ref().map(|series| format!("{SERIES_PREFIX}{series}"))),
        Holder::Operator(Operator { id, level: Level::Admin, .. }) => (ADMIN_GROUP, Some(format!("{PREFIX}{id}"))),
        Holder::Operator(Operator { id, level: Level::Reader, .. }) => (READER_GROUP, Some(format!("{PREFIX}{id}"))),
    };
    let name = holder.user_name();
    let subject =
        Subject { second_group: identity.as_deref(), lifetime: Some(lifetime), ..Subject::client(&name, group) };
    let (user, endpoint) = (pki.kubernetes.issue(&subject)?, spec.endpoint.or_port(ports::KUBERNETES_API).to_string());
    Ok(client::kubeconfig(spec.name.as_str(), &endpoint, pki.kubernetes.certificate(), &user))
}
