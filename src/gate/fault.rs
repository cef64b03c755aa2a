//! Faults that the proof and the twin simulation plant in the gate, to show that they would find
//! them. Outside of tests no gate has one.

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
    HoldNeverEnds,
    HoldNeedsNoCause,
    PassKeepsHoldTimer,
    SparedStaysReady,
    EveryBootMayBeIdle,
    ActivityIgnored,
}
