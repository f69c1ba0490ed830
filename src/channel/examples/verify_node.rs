//! Attests one node against a policy, with no secret.
//!
//! Run it as `cargo run -p cairn-channel --example verify_node -- policy.toml 192.0.2.10`.

use std::{env, fs};

use anyhow::{Context, Result, bail};
use cairn_attest::Policy;
use cairn_channel::{Error, dial_attested};

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [path, endpoint] = arguments.as_slice() else { bail!("give a policy file and a node's endpoint") };
    let policy = Policy::parse(&fs::read(path).with_context(|| format!("cannot read {path}"))?)?;

    // The attestation result holds for this connection alone, so any call to the node must go over this channel.
    let (_channel, verdict) = match dial_attested(&endpoint.parse()?, &policy, None).await {
        Ok(attested) => attested,
        Err(Error::Refused(refusal)) => bail!("refused with the code {}: {refusal}", refusal.code),
        Err(other) => bail!("no evidence was judged: {other}"),
    };
    println!("machine {} runs {}, with assurance {}", verdict.machine, verdict.image.name, verdict.assurance);
    match verdict.identity {
        Some(identity) => println!("it is {} {} of cluster {}", identity.role, identity.node, identity.cluster),
        None => println!("it has no identity"),
    }
    Ok(())
}
