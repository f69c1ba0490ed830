//! Tells an identity provider's token from a pod's.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::HeaderMap;
use http::header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL};
use serde_json::{Map, Value};

/// Whether the request's only credential is a JWT that Kubernetes did not issue, such as an identity provider's.
///
/// The signature needs no check here: the API server refuses a token whose claims were changed.
pub fn is_foreign(headers: &HeaderMap) -> bool {
    let mut protocols = headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter();
    let has_second_token = protocols.any(|value| String::from_utf8_lossy(value.as_bytes()).contains("bearer"));
    !has_second_token
        && claims(headers).is_some_and(|claims| !claims.keys().any(|key| key.starts_with("kubernetes.io")))
}

fn claims(headers: &HeaderMap) -> Option<Map<String, Value>> {
    let [value] = headers.get_all(AUTHORIZATION).iter().collect::<Vec<_>>()[..] else { return None };
    let token = value.to_str().ok()?.strip_prefix("Bearer ")?;
    let [_, payload, _] = token.split('.').collect::<Vec<_>>()[..] else { return None };
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(payload).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lone_token_of_another_issuer_is_foreign() {
        let token = |claims: &str| format!("Bearer e30.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(claims));
        let (person, pod) = (token(r#"{"iss":"https://id.example"}"#), token(r#"{"kubernetes.io":{"pod":{}}}"#));
        let judge = |sent: &[(&'static str, &str)]| {
            is_foreign(&sent.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect())
        };
        assert!(judge(&[("authorization", &person), ("sec-websocket-protocol", "v5.channel.k8s.io")]));
        assert!(!judge(&[]) && !judge(&[("authorization", &pod)]));
        assert!(!judge(&[("authorization", &pod), ("authorization", &person)]));
        assert!(!judge(&[
            ("authorization", &person),
            ("sec-websocket-protocol", "base64url.bearer.authorization.k8s.io.x")
        ]));
    }
}
