import { runScript, type Driver, type ScriptInput, type WaitingConnection } from './driver.js';
import { isYes, type Reply } from './script.js';

/** Runs the script and then WAIT. WAIT blocks its connection, so that is not the app's. */
export class ReplicatedWriter {
  private connection?: WaitingConnection;

  constructor(
    private readonly connect: NonNullable<Driver['openWaiting']>,
    private readonly replicas: number,
    private readonly timeout: number,
  ) {}

  async run(input: ScriptInput): Promise<unknown> {
    const { replies, reached } = await runScript(this.open(), input);
    if (reached >= this.replicas) return replies;
    const error = new Error(
      `The write reached ${reached} of ${this.replicas} Redis replicas within ${this.timeout} ms.`,
    );
    // A read needs no replica, so a replay still works while they are away.
    return (replies as Reply[]).map((reply) => (isYes(reply) ? error : reply));
  }

  open(): WaitingConnection {
    return (this.connection ??= this.connect(this.replicas, this.timeout));
  }

  close(): void {
    this.connection?.close();
    this.connection = undefined;
  }
}
