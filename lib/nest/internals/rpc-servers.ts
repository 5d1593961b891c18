// Checked against Nest 10.0, 10.4, 11.2 and 12.6. A handler's context says less of a message than its server knows.
import type { ModulesContainer } from '@nestjs/core';
import type { Channel } from '../../messaging/transports/amqp-channel.js';
import { keepUndecoded, watchEvent, type KafkaRecord } from '../../messaging/transports/kafka.js';
import { expectManualAck } from '../../messaging/transports/rabbitmq.js';

/** Nest links the handlers of one event. */
interface Chain {
  readonly next?: Chain;
}

interface RpcServer {
  getHandlerByPattern(pattern: string): Chain | null;
  handleEvent(pattern: string, packet: unknown, context: object, ...rest: unknown[]): unknown;
  /** Nest 12's TCP server has it, and passes only some of its events to `handleEvent`. */
  dispatchMessage?(
    socket: unknown,
    packet: { id?: unknown },
    pattern: string,
    context: object,
  ): unknown;
}

interface RabbitServer extends RpcServer {
  readonly options?: { noAck?: boolean };
  handleMessage(this: RabbitServer, message: object | null, channel: Channel): unknown;
}

interface KafkaServer extends RpcServer {
  readonly parser: { parse(record: KafkaRecord): KafkaRecord };
}

const watched = new WeakSet<object>();
const emitted = new WeakSet<object>();

/** Whether the message with this context is an event, as one for a `@MessagePattern()` handler can be. */
export function wasEmitted(transportContext: unknown): boolean {
  return emitted.has(transportContext as object);
}

export async function watchServers(modules: ModulesContainer): Promise<void> {
  const nest = await import('@nestjs/microservices');
  const { ServerKafka, ServerMqtt, ServerNats, ServerRedis, ServerRMQ, ServerTCP } = nest;
  const builtIn = [ServerKafka, ServerMqtt, ServerNats, ServerRedis, ServerRMQ, ServerTCP];
  const onServer = (server: unknown): void => {
    if (!builtIn.some((kind) => server instanceof kind) || !isNew(server as object)) return;
    noteEvents(server as RpcServer);
    if (server instanceof ServerRMQ) watchRabbit(ServerRMQ.prototype as unknown as RabbitServer);
    if (server instanceof ServerKafka) watchKafka(server as unknown as KafkaServer);
  };
  const servers = (modules as Partial<ModulesContainer>).getRpcTargetRegistry?.();
  if (servers) return void servers.subscribe(onServer);

  // Before Nest 11.1 the container does not list its servers, so each is met as it gets its handlers.
  const { prototype } = nest.Server;
  if (!isNew(prototype)) return;
  const addHandler = Reflect.get(prototype, 'addHandler');
  prototype.addHandler = function (...args): void {
    onServer(this);
    addHandler.apply(this, args);
  };
}

function noteEvents(server: RpcServer): void {
  const handleEvent = server.handleEvent.bind(server);
  server.handleEvent = (pattern, packet, context, ...rest): unknown => {
    if (Object(context) === context) emitted.add(context);
    return handleEvent(pattern, packet, context, ...rest);
  };
  const dispatchMessage = server.dispatchMessage?.bind(server);
  if (!dispatchMessage) return;
  server.dispatchMessage = (socket, packet, pattern, context): unknown => {
    if (packet.id === undefined) emitted.add(context);
    return dispatchMessage(socket, packet, pattern, context);
  };
}

/** On the class, since a subclass may pass it a changed copy of the message. */
function watchRabbit(prototype: RabbitServer): void {
  if (!isNew(prototype)) return;
  const handleMessage = Reflect.get(prototype, 'handleMessage');
  prototype.handleMessage = function (message, channel): unknown {
    if (message && this.options?.noAck === false) {
      expectManualAck(message, channel, (pattern) => lengthOf(this.getHandlerByPattern(pattern)));
    }
    return handleMessage.call(this, message, channel);
  };
}

function watchKafka(server: KafkaServer): void {
  const { parser } = server;
  const parse = parser.parse.bind(parser);
  parser.parse = (record): KafkaRecord => {
    const decoded = parse(record);
    keepUndecoded(decoded, record);
    return decoded;
  };
  const handleEvent = server.handleEvent.bind(server);
  server.handleEvent = (pattern, packet, context, ...rest): unknown =>
    watchEvent(context, lengthOf(server.getHandlerByPattern(pattern)), () =>
      handleEvent(pattern, packet, context, ...rest),
    );
}

function isNew(target: object): boolean {
  return !watched.has(target) && Boolean(watched.add(target));
}

function lengthOf(chain: Chain | null | undefined): number {
  return chain ? 1 + lengthOf(chain.next) : 0;
}
