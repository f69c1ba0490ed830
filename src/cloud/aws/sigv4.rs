//! AWS Signature Version 4, for a form that is posted to a service's root.

use anyhow::{Context, Result};
use http::Method;
use ring::hmac;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use time::OffsetDateTime;

use crate::http::Request;

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const FORM: &str = "application/x-www-form-urlencoded; charset=utf-8";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Credentials {
    access_key_id: String,
    secret_access_key: String,
    token: String,
}

pub fn post(base: &str, body: String, service: &str, region: &str, credentials: &Credentials) -> Result<Request> {
    let Credentials { access_key_id, secret_access_key, token } = credentials;
    let (_, host) = base.split_once("://").context("the service's address is not a URL")?;
    let now = OffsetDateTime::now_utc();
    let day = format!("{:04}{:02}{:02}", now.year(), u8::from(now.month()), now.day());
    let moment = format!("{day}T{:02}{:02}{:02}Z", now.hour(), now.minute(), now.second());
    let hash = |text: &str| hex::encode(Sha256::digest(text));

    let names = "content-type;host;x-amz-date;x-amz-security-token";
    let headers = format!("content-type:{FORM}\nhost:{host}\nx-amz-date:{moment}\nx-amz-security-token:{token}\n");
    let canonical = format!("POST\n/\n\n{headers}\n{names}\n{}", hash(&body));
    let scope = format!("{day}/{region}/{service}/aws4_request");
    let statement = format!("{ALGORITHM}\n{moment}\n{scope}\n{}", hash(&canonical));

    // Each part of the scope narrows the key, and the last key signs.
    let mut chained = format!("AWS4{secret_access_key}").into_bytes();
    for part in [day.as_str(), region, service, "aws4_request", statement.as_str()] {
        chained = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &chained), part.as_bytes()).as_ref().to_vec();
    }
    let signature = hex::encode(chained);
    let authorization =
        format!("{ALGORITHM} Credential={access_key_id}/{scope}, SignedHeaders={names}, Signature={signature}");
    Ok(Request::new(Method::POST, format!("{base}/"))
        .header("x-amz-date", moment)
        .header("x-amz-security-token", token)
        .header("authorization", authorization)
        .body(FORM, body))
}
