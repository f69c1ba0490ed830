//! What one policy's `[hardware]` allows and another's does not.

use serde_json::Value;

use crate::HardwarePolicy;

/// Where one of these is empty, anything passes, or the vendors' own roots do.
const OPEN_IF_EMPTY: [&str; 3] = ["hardware.snp.measurements", "hardware.tdx.measurements", "hardware.roots"];

/// Goes by each setting's name, and takes one that it cannot rank for laxer. So a new setting is never overlooked.
pub(super) fn beyond(own: &HardwarePolicy, theirs: &HardwarePolicy) -> Vec<String> {
    let [own, theirs] = [own, theirs].map(|policy| serde_json::to_value(policy).unwrap_or_default());
    compare("hardware", &own, &theirs)
}

fn compare(key: &str, own: &Value, theirs: &Value) -> Vec<String> {
    let is_laxer = match (own, theirs) {
        _ if own == theirs => false,
        (Value::Object(own), _) => {
            return own.iter().flat_map(|(name, own)| compare(&format!("{key}.{name}"), own, &theirs[name])).collect();
        }
        (Value::Array(own), _) if own.is_empty() => OPEN_IF_EMPTY.contains(&key),
        (_, Value::Array(theirs))
            if theirs.is_empty() && key.ends_with(".measurements") && OPEN_IF_EMPTY.contains(&key) =>
        {
            false
        }
        (Value::Array(own), Value::Array(theirs)) => {
            let more = own.iter().filter(|entry| !theirs.contains(entry));
            return more.map(|entry| format!("has {:.120} in {key}", entry.to_string())).collect();
        }
        (Value::Bool(own), _) if key.contains(".allow_") => *own,
        (Value::Bool(own), _) if key.contains(".require_") => !own,
        (Value::Number(_), _) if key.contains(".minimum_") => own.as_u64() < theirs.as_u64(),
        (Value::Number(_), _) if key.contains(".max_") => own.as_u64() > theirs.as_u64(),
        _ => true,
    };
    Vec::from_iter(is_laxer.then(|| format!("has {key} = {own}")))
}
