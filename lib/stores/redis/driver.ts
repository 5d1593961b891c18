import { SCRIPT, SCRIPT_SHA } from './script.js';

export interface ScriptInput {
  readonly keys: string[];
  readonly args: (string | Buffer)[];
}

export type ScriptCommand = 'eval' | 'evalSha';

/** What the store needs of a client library. Text in a reply comes as a Buffer. */
export interface Driver {
  readonly isCluster: boolean;
  /** `script` is the source for `eval`, and its digest for `evalSha`. */
  run(command: ScriptCommand, script: string, input: ScriptInput): Promise<unknown>;
  /** Absent if the client cannot be made to send WAIT on the connection that wrote. */
  readonly openWaiting?: (replicas: number, timeout: number) => WaitingConnection;
  /** The masters that a Cluster's client knows of now. Absent for any other client. */
  readonly masters?: () => Promise<ClusterNode[]>;
}

/** One node of a Cluster, reached directly. */
export interface ClusterNode {
  /** Runs a script that declares no keys. */
  run(script: string, args: string[]): Promise<unknown>;
  /** Its reply to CLUSTER NODES. */
  clusterNodes(): Promise<string>;
}

/** A connection of the store's own, on which WAIT follows each script. */
export interface WaitingConnection {
  run(command: ScriptCommand, script: string, input: ScriptInput): Promise<Replicated>;
  close(): void;
}

export interface Replicated {
  readonly replies: unknown;
  /** How many replicas have what the script wrote. */
  readonly reached: number;
}

/** Runs the store's script. */
export function runScript<T>(
  target: { run(command: ScriptCommand, script: string, input: ScriptInput): Promise<T> },
  input: ScriptInput,
): Promise<T> {
  return target.run('evalSha', SCRIPT_SHA, input).catch((error: unknown) => {
    // After a restart, a failover or SCRIPT FLUSH. EVAL also loads the script.
    if (!hasCode(error, 'NOSCRIPT')) throw error;
    return target.run('eval', SCRIPT, input);
  });
}

/** Some proxies put `ERR` before the server's own code. */
export function hasCode(error: unknown, ...codes: string[]): boolean {
  const message = (error as Partial<Error> | null)?.message?.replace(/^ERR /, '');
  return codes.some((code) => message?.startsWith(code));
}
