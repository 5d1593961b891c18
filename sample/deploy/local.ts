import { copyFileSync, readFileSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import {
  freePort,
  LOOPBACK,
  scratchFolder,
  startNode,
  startServer,
  type Server,
} from '../../test/support/servers/process.js';

export type Instances = readonly [Server, Server];

export function urlOf({ port }: Server): string {
  return `http://${LOOPBACK}:${port}`;
}

export function startInstances(env: NodeJS.ProcessEnv): Promise<Instances> {
  return Promise.all([
    startNode('build/sample/main.js', env),
    startNode('build/sample/main.js', env),
  ]);
}

export async function startNginx(instances: Instances): Promise<Server> {
  const [folder, port] = [scratchFolder(), await freePort()];
  const temporaryPaths = ['client_body', 'proxy', 'fastcgi', 'uwsgi', 'scgi'].map(
    (name) => `${name}_temp_path ${folder};`,
  );
  const file = localCopy('nginx/nginx.conf', folder, instances, (text) =>
    text
      .replace('listen 8080', `listen ${LOOPBACK}:${port}`)
      .replace('http {', `http { ${temporaryPaths.join(' ')}`),
  );
  return startServer('nginx', port, [
    '-c',
    file,
    '-e',
    'stderr',
    '-g',
    `daemon off; master_process off; pid ${folder}/pid;`,
  ]);
}

export interface Prometheus extends Server {
  /** The value of a query that gives one number, if it gives one. */
  query(expression: string): Promise<number | undefined>;
}

export async function startPrometheus(instances: Instances): Promise<Prometheus> {
  const [folder, port] = [scratchFolder(), await freePort()];
  copyFileSync('sample/deploy/prometheus/alerts.yml', join(folder, 'alerts.yml'));
  const file = localCopy('prometheus/prometheus.yml', folder, instances);
  const flags = [
    `--config.file=${file}`,
    `--storage.tsdb.path=${folder}/data`,
    `--web.listen-address=${LOOPBACK}:${port}`,
  ];
  const server = await startServer('prometheus', port, flags);

  const query = async (expression: string): Promise<number | undefined> => {
    const response = await fetch(
      `${urlOf(server)}/api/v1/query?query=${encodeURIComponent(expression)}`,
    );
    const { data } = (await response.json()) as { data: { result: { value: [number, string] }[] } };
    return data.result[0] && Number(data.result[0].value[1]);
  };
  return Object.assign(server, { query });
}

/** The file that the compose deployment uses, with loopback addresses for the containers' names. */
function localCopy(
  source: string,
  folder: string,
  instances: Instances,
  edit = (text: string): string => text,
): string {
  const text = readFileSync(join('sample/deploy', source), 'utf8')
    .replace('app-1:3000', `${LOOPBACK}:${instances[0].port}`)
    .replace('app-2:3000', `${LOOPBACK}:${instances[1].port}`);
  const file = join(folder, basename(source));
  writeFileSync(file, edit(text));
  return file;
}
