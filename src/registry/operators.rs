//! The list of operators. A certificate that is not on it counts for nothing.

use cairn_model::{Operator, OperatorName};
use tonic::Status;

use super::view::OPERATORS;
use super::{View, Writes};

pub fn add(new: &Operator, now: i64, view: &View, writes: &mut Writes) -> Result<(), Status> {
    if !new.is_valid(now) {
        return Err(Status::invalid_argument(
            "the credential has ended already by the node's clock; check both clocks",
        ));
    }
    if view.operators.contains(new) {
        return Ok(());
    }
    if view.operators.iter().any(|held| held.id == new.id || (held.name == new.name && held.is_valid(now))) {
        let message = format!("{} has a credential already; revoke it first, or choose another name", new.name);
        return Err(Status::already_exists(message));
    }
    let mut operators = view.operators.to_vec();
    if operators.len() >= Operator::MAX {
        let ended = operators.iter().position(|held| !held.is_valid(now));
        let full = || Status::resource_exhausted(format!("{} credentials are valid; revoke one first", Operator::MAX));
        operators.remove(ended.ok_or_else(full)?);
    }
    operators.push(new.clone());
    writes.set(OPERATORS, Some(&operators));
    Ok(())
}

/// Also one that has expired, since a host can set a node's clock back.
pub fn revoke(name: &OperatorName, view: &View, writes: &mut Writes) -> Result<(), Status> {
    if !view.operators.iter().any(|held| held.name == *name) {
        return Err(Status::not_found(format!("the cluster has no operator {name}; see `cairn operator list`")));
    }
    let mut operators = view.operators.to_vec();
    operators.iter_mut().filter(|held| held.name == *name).for_each(|held| held.revoked = true);
    if operators != *view.operators {
        writes.set(OPERATORS, Some(&operators));
    }
    Ok(())
}
