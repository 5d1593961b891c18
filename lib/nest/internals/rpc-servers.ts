// Checked against Nest 10.0, 10.4, 11.2 and 12.6.
import type { ModulesContainer } from '@nestjs/core';
import { expectManualAck, type Channel } from '../../messaging/transports/rabbitmq.js';

/** Nest links the handlers of one event. */
interface Chain {
  readonly next?: Chain;
}

interface RabbitServer {
  readonly options?: { noAck?: boolean };
  getHandlerByPattern(pattern: string): Chain | null;
  handleMessage(this: RabbitServer, message: object | null, channel: Channel): unknown;
}

const watched = new WeakSet<object>();

/** Only a RabbitMQ server knows whether acknowledgement is manual. Its class is changed once the app has one. */
export async function watchRabbitServers(modules: ModulesContainer): Promise<void> {
  const { Server, ServerRMQ } = await import('@nestjs/microservices');
  const onServer = (server: unknown): void => {
    if (server instanceof ServerRMQ) watch(ServerRMQ.prototype as unknown as RabbitServer);
  };
  const servers = (modules as Partial<ModulesContainer>).getRpcTargetRegistry?.();
  if (servers) return void servers.subscribe(onServer);

  // Before Nest 11.1 the container does not list its servers, so each is met as it gets its handlers.
  const { prototype } = Server;
  if (watched.has(prototype)) return;
  watched.add(prototype);
  const addHandler = Reflect.get(prototype, 'addHandler');
  prototype.addHandler = function (...args): void {
    onServer(this);
    addHandler.apply(this, args);
  };
}

/** On the class, since a subclass may pass it a changed copy of the message. */
function watch(prototype: RabbitServer): void {
  if (watched.has(prototype)) return;
  watched.add(prototype);
  const handleMessage = Reflect.get(prototype, 'handleMessage');
  prototype.handleMessage = function (message, channel): unknown {
    if (message && this.options?.noAck === false) {
      expectManualAck(message, channel, (pattern) => lengthOf(this.getHandlerByPattern(pattern)));
    }
    return handleMessage.call(this, message, channel);
  };
}

function lengthOf(chain: Chain | null | undefined): number {
  return chain ? 1 + lengthOf(chain.next) : 0;
}
