//! Operators, to and from their messages.

use cairn_model::{Invalid, Operator};

use super::{OperatorList, field};

impl From<&Operator> for super::Operator {
    fn from(Operator { id, name, level, expires, revoked }: &Operator) -> Self {
        let (id, name, level) = (id.to_string(), name.to_string(), level.to_string());
        Self { id, name, level, expires: *expires, revoked: *revoked }
    }
}

impl TryFrom<super::Operator> for Operator {
    type Error = Invalid;

    fn try_from(super::Operator { id, name, level, expires, revoked }: super::Operator) -> Result<Self, Invalid> {
        let (id, name, level) = (field("id", &id)?, field("name", &name)?, field("level", &level)?);
        Ok(Self { id, name, level, expires, revoked })
    }
}

impl OperatorList {
    pub fn new(operators: &[Operator]) -> Self {
        Self { operators: operators.iter().map(Into::into).collect() }
    }

    pub fn check(self) -> Result<Vec<Operator>, Invalid> {
        self.operators.into_iter().map(Operator::try_from).collect()
    }
}
