//! The node's side of the exchange.

use std::sync::Arc;

use anyhow::Result;
use cairn_attest::{Binding, Challenge, Evidence, Hello, refuse};
use cairn_model::{Identity, SigningKey, text};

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
) -> Result<()> {
    send(stream, &attester.hello()).await?;
    let Decision::Challenge(challenge) = decision(stream).await? else { refuse!("the verifier sent no challenge") };
    let turn = turn.await;
    let evidence = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        attester.answer(binding, &challenge)
    });
    send(stream, &evidence.await??).await?;
    let Decision::Accepted(()) = decision(stream).await? else { refuse!("the verifier sent a second challenge") };
    Ok(())
}

async fn decision(stream: &mut impl Stream) -> Result<Decision> {
    match receive::<Reply>(stream, SMALL_FRAME).await?.decision {
        Some(Decision::Refused(cause)) => {
            refuse!("this node's evidence was refused: {:.2000}", text::printable(&cause.replace('\n', " ")))
        }
        Some(decision) => Ok(decision),
        None => refuse!("the verifier sent an empty frame"),
    }
}
