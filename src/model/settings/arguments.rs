//! Checks the owner's arguments for the API server and the kubelet.

use std::collections::BTreeMap;

use super::values::Kind;
use super::{Settings, allowed, combinations, is_listed, is_plain, unknown};
use crate::Invalid;

pub const ADMISSION_PLUGINS: &str = "enable-admission-plugins";
pub const FEATURE_GATES: &str = "feature-gates";
pub const RUNTIME_CONFIG: &str = "runtime-config";
/// Its value names a file in the workspace.
pub const OIDC_CA_FILE: &str = "oidc-ca-file";

const API_SERVER_ARGS: &str = "api_server_args";
const KUBELET_ARGS: &str = "kubelet_args";
const MAX_VALUE_BYTES: usize = 2048;
/// None means anything to systemd, which may start the kubelet.
const KUBELET_MARKS: &str = "-_=./:,<%*+@";
/// Users and groups that begin so have rights from the start.
const RESERVED_PREFIXES: [&str; 3] = ["system:", "cairn:", "kubeadm:"];

pub type Arguments = BTreeMap<String, String>;
type Known = &'static [(Kind, &'static str)];

/// Refuses what would undo one of the cluster's rules.
pub fn check_safe(settings: &Settings) -> Result<(), Invalid> {
    for (table, arguments, known) in tables(settings) {
        for (name, value) in arguments {
            let kind = kind_of(table, name, known)?;
            check_characters(table, kind, value).map_err(|cause| within(table, format!("{name} {cause}")))?;
            if is_listed(allowed::GUARDS, name) {
                check_value(table, name, kind, value)?;
            }
            let mut gates = value.split(',').filter_map(|entry| Some(entry.split_once('=')?.0));
            if let Some(gate) = gates.find(|gate| name == FEATURE_GATES && !is_listed(allowed::GATES, gate)) {
                return Err(unknown(table, gate, allowed::REFUSED_GATES, [allowed::GATES]));
            }
        }
    }
    check_oidc(&settings.api_server_args).map_err(|cause| within(API_SERVER_ARGS, cause))
}

/// Refuses what Kubernetes' programs would exit on.
pub fn check_usable(settings: &Settings) -> Result<(), Invalid> {
    for (table, arguments, known) in tables(settings) {
        for (name, value) in arguments {
            check_value(table, name, kind_of(table, name, known)?, value)?;
        }
    }
    let Settings { api_server_args, kubelet_args, .. } = settings;
    combinations::check_api_server(api_server_args).map_err(|cause| within(API_SERVER_ARGS, cause))?;
    combinations::check_kubelet(kubelet_args, api_server_args).map_err(|cause| within(KUBELET_ARGS, cause))
}

/// Each table's name, what it has, and what it may have.
pub(super) fn tables(settings: &Settings) -> [(&'static str, &Arguments, Known); 2] {
    [
        (API_SERVER_ARGS, &settings.api_server_args, allowed::API_SERVER),
        (KUBELET_ARGS, &settings.kubelet_args, allowed::KUBELET),
    ]
}

/// What an argument takes, if it is one of the `known`.
pub(super) fn kind_of(table: &str, written: &str, known: Known) -> Result<Kind, Invalid> {
    // Kubernetes reads `_` as `-`. Only one spelling passes, so no argument can be given twice.
    let name = written.trim_start_matches('-').split('=').next().unwrap_or_default().replace('_', "-");
    let Some((kind, _)) = known.iter().find(|(_, names)| is_listed(names, &name)) else {
        return Err(unknown(table, &name, allowed::REFUSED_ARGUMENTS, known.iter().map(|(_, names)| *names)));
    };
    if written != name {
        return Err(Invalid(format!("settings.{table}: write {written:.80?} as {name} = \"VALUE\"")));
    }
    Ok(*kind)
}

fn check_characters(table: &str, kind: Kind, value: &str) -> Result<(), String> {
    // In a pod's command, `$(NAME)` stands for a variable.
    let is_inert = |c: char| c.is_alphanumeric() || c == ' ' || (c.is_ascii_punctuation() && c != '$');
    if matches!(kind, Kind::File) {
        Ok(())
    } else if value.is_empty() {
        Err("is empty; give it a value, or leave it out".into())
    } else if value.len() > MAX_VALUE_BYTES {
        Err(format!("is over the limit of {MAX_VALUE_BYTES} bytes"))
    } else if table == KUBELET_ARGS && !is_plain(value, MAX_VALUE_BYTES, KUBELET_MARKS) {
        Err(format!("takes letters, digits and any of `{KUBELET_MARKS}`, and no spaces"))
    } else if !value.chars().all(is_inert) {
        Err("takes letters, digits, spaces and any punctuation but `$`".into())
    } else {
        Ok(())
    }
}

fn check_value(table: &str, name: &str, kind: Kind, value: &str) -> Result<(), Invalid> {
    if !kind.fits(value) {
        return Err(within(table, format!("{name} takes {}", kind.wanted())));
    }
    Ok(())
}

fn within(table: &str, cause: String) -> Invalid {
    Invalid(format!("settings.{table}: {cause}"))
}

/// An identity provider must not be able to name a node, a controller or an administrator.
fn check_oidc(arguments: &Arguments) -> Result<(), String> {
    let get = |name: &str| arguments.get(&format!("oidc-{name}"));
    let is_whole = get("issuer-url").is_some_and(|url| url.starts_with("https://")) && get("client-id").is_some();
    if !is_whole && arguments.keys().any(|name| name.starts_with("oidc-")) {
        return Err("OIDC needs oidc-client-id, and an oidc-issuer-url that begins with https://".into());
    }
    for what in ["username", "groups"] {
        let is_safe = match get(&format!("{what}-prefix")) {
            // Kubernetes puts the issuer before a user's name by itself, unless the claim is `email`.
            None => get(&format!("{what}-claim")).is_none_or(|claim| what == "username" && claim != "email"),
            // A lone dash turns the prefix off.
            Some(prefix) => {
                let overlaps = |reserved: &&str| prefix.starts_with(*reserved) || reserved.starts_with(prefix.as_str());
                prefix != "-" && !RESERVED_PREFIXES.iter().any(overlaps)
            }
        };
        if !is_safe {
            return Err(format!(
                "set oidc-{what}-prefix to one such as \"oidc:\", or the provider could speak for a node or an administrator"
            ));
        }
    }
    Ok(())
}
