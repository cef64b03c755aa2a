//! Route names.

pub const LIVEZ: &str = "/livez";
pub const READYZ: &str = "/readyz";
pub const STARTUPZ: &str = "/startupz";
pub const HEALTHZ: &str = "/healthz";
pub const GRPC_CHECK: &str = "/grpc.health.v1.Health/Check";
pub const PING: &str = "/ping";
pub const METRICS: &str = "/metrics";
pub const POSTSTART: &str = "/poststart";
pub const HOOK_FAILED: &str = "/poststart/failed";
pub const PRESTOP: &str = "/prestop";
pub const PAUSE: &str = "/pause";
pub const DRAIN: &str = "/drain";
pub const RESUME: &str = "/resume";
pub const STATUS: &str = "/status";
pub const EXEC_BEGIN: &str = "/exec/begin";
pub const EXEC_END: &str = "/exec/end";
pub const RESIDENT: &str = "/resident";
pub const RESIDENT_RESULT: &str = "/resident/result";

pub const ALL: [&str; 18] = [
    LIVEZ,
    READYZ,
    STARTUPZ,
    HEALTHZ,
    GRPC_CHECK,
    PING,
    METRICS,
    POSTSTART,
    HOOK_FAILED,
    PRESTOP,
    PAUSE,
    DRAIN,
    RESUME,
    STATUS,
    EXEC_BEGIN,
    EXEC_END,
    RESIDENT,
    RESIDENT_RESULT,
];
