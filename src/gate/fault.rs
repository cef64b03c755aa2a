//! Faults that the proof and the twin simulation plant in the gate, to show that they would find
//! them. Outside of tests no gate has one.

use super::Gate;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fault {
    LateResultCounts,
    LatePassLatches,
    LateResultOutranksDrain,
    DuplicateResetsAgain,
    PauseNeverEnds,
    NoResultRepeatsFailure,
    PausePassesEveryStartup,
    StartupDelayIgnored,
}

impl Gate {
    #[cfg(not(test))]
    pub(super) fn has(&self, _: Fault) -> bool {
        false
    }

    #[cfg(test)]
    pub(super) fn has(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    #[cfg(test)]
    pub fn with_fault(self, fault: Option<Fault>) -> Self {
        Self { fault, ..self }
    }
}
