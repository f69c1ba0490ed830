//! The node's side of the exchange.

use std::sync::Arc;

use anyhow::{Context, Result};
use cairn_attest::{Binding, Challenge, Evidence, Hello, Refusal, RefusalCode, refuse};
use cairn_model::{Identity, SigningKey, text};

use crate::Error;
use crate::exchange::{Decision, Reply, SMALL_FRAME, Stream, receive, send};

/// Gives evidence for one node's keys.
pub trait Attest: Send + Sync + 'static {
    fn hello(&self) -> Hello;
    /// Blocks on the hardware. Nothing of the challenge goes into what that signs.
    fn answer(&self, binding: Binding, challenge: &Challenge) -> Result<Evidence>;
    /// The identity key, which the evidence is for.
    fn key(&self) -> &SigningKey;
    /// What this boot has measured, once it has joined or unlocked.
    fn identity(&self) -> Option<Identity>;
}

/// Runs the exchange until the verifier accepts. What `turn` yields is held while the hardware works.
pub(crate) async fn attest<T: Send + 'static>(
    attester: Arc<dyn Attest>,
    stream: &mut impl Stream,
    binding: Binding,
    turn: impl Future<Output = T>,
) -> Result<(), Error> {
    send(stream, &attester.hello()).await?;
    let Decision::Challenge(challenge) = decision(stream).await? else {
        refuse!(ProtocolViolation, "the verifier sent no challenge")
    };
    let turn = turn.await;
    let evidence = tokio::task::spawn_blocking(move || {
        let _held = turn;
        attester.answer(binding, &challenge)
    });
    send(stream, &evidence.await.context("the attester failed")??).await?;
    let Decision::Accepted(()) = decision(stream).await? else {
        refuse!(ProtocolViolation, "the verifier sent a second challenge")
    };
    Ok(())
}

async fn decision(stream: &mut impl Stream) -> Result<Decision, Error> {
    let Reply { decision, code } = receive(stream, SMALL_FRAME).await?;
    match decision {
        Some(Decision::Refused(cause)) => {
            let cause =
                format!("this node's evidence was refused: {:.2000}", text::printable(&cause.replace('\n', " ")));
            Err(Refusal::new(RefusalCode::named(&code), cause).into())
        }
        Some(decision) => Ok(decision),
        None => refuse!(ProtocolViolation, "the verifier sent an empty frame"),
    }
}

#[cfg(test)]
mod tests {
    use cairn_attest::refusal;
    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::exchange::conclude;

    #[tokio::test]
    async fn a_refusal_crosses_with_its_code_and_reads_without_one() {
        let (mut verifier, mut attester) = tokio::io::duplex(SMALL_FRAME as usize);
        conclude::<()>(&mut verifier, Err(refusal!(OldTcb, "no").into())).await.unwrap_err();
        // Field 3 alone, as release 0.1.0 sends it; and then with a code of a later release in field 4.
        verifier.write_all(b"\0\0\0\x04\x1a\x02no").await.unwrap();
        verifier.write_all(b"\0\0\0\x09\x1a\x02no\x22\x03new").await.unwrap();
        for code in [RefusalCode::OldTcb, RefusalCode::Unspecified, RefusalCode::Unspecified] {
            let Err(Error::Refused(refusal)) = decision(&mut attester).await else { panic!("it is no refusal") };
            assert_eq!(refusal, Refusal::new(code, "this node's evidence was refused: no"));
        }
    }
}
