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
  handleMessage(message: object | null, channel: Channel): unknown;
}

const watched = new WeakSet<object>();

/** Only a RabbitMQ server knows whether acknowledgement is manual. No other server is changed. */
export async function watchRabbitServers(modules: ModulesContainer): Promise<void> {
  const { Server, ServerRMQ } = await import('@nestjs/microservices');
  const onServer = (server: unknown): void => {
    if (server instanceof ServerRMQ) watch(server as unknown as RabbitServer);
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

function watch(server: RabbitServer): void {
  if (server.options?.noAck !== false || watched.has(server)) return;
  watched.add(server);
  const handleMessage = server.handleMessage.bind(server);
  const countHandlers = (pattern: string): number => lengthOf(server.getHandlerByPattern(pattern));
  server.handleMessage = (message, channel): unknown => {
    if (message) expectManualAck(message, channel, countHandlers);
    return handleMessage(message, channel);
  };
}

function lengthOf(chain: Chain | null | undefined): number {
  return chain ? 1 + lengthOf(chain.next) : 0;
}
